// What the host passes to each kernel.
#pragma once

#include "cuda/kernels/quantize_parameters.hpp"
#include "cuda/kernels/schedule.hpp"
#include "cuda/kernels/shares.hpp"
#include "cuda/kernels/tile_lists.hpp"

namespace tilewise::kernels {

struct alignas(64) TensorMap {
  core::u8 opaque[128];
};

// What each split of the keys leaves in the workspace, for rows in the order (batch, head, row).
struct SplitResults {
  float* outputs = nullptr;     // (rows, splits, value_dim), not normalised
  float* statistics = nullptr;  // (rows, splits, 2): the maximum and the sum

  TILEWISE_INLINE static core::i64 row_index(const core::AttentionProblem& problem, int batch,
                                             int head, int row) {
    const core::i64 slab = problem.batch.packed() ? 0 : batch;
    return (slab * problem.heads + head) * problem.batch.q_rows + row;
  }
};

struct ForwardParameters {
  TensorMap q_map, k_map, v_map, out_map;
  core::AttentionProblem problem;
  Schedule schedule;
  core::u32* claimed_items = nullptr;  // starts at 0; null deals the items out in a fixed order
  SplitResults splits;
  BlockScales block_scales;
  TileLists lists;
  Routes routes;  // from here on, only with pages
  ShareSchedule shares;
  PartialRows partials;
  // The decode kernel of the same call has waited for the inputs, and this one may overlap it.
  bool follows_decode = false;
  const int* idle_teams = nullptr;  // as the decode kernel has decided, if it does
};

struct CounterParameters {
  core::u32* counter = nullptr;
};

// Shared prefixes keep the tensor cores busy, and the rest of a decode step keeps memory busy. So
// the two kernels run side by side, on as many multiprocessors as each has work for.
struct Division {
  ShareSchedule prefixes;
  int prefix_step_keys = 0;
  float prefix_step_cost = 0;  // in decode steps on all the workers of a multiprocessor
  int multiprocessors = 0;
  int* idle_prefix_teams = nullptr;  // null if the kernels run in turn
};

struct DecodeParameters {
  core::AttentionProblem problem;
  Routes routes;
  ShareSchedule schedule;
  PartialRows partials;
  int group_size = 1;
  core::u32* claimed_items = nullptr;  // the forward kernel's, to be set to 0
  Division division;
};

struct JoinSchedule {
  int candidates = 0;         // sequences, or teams if the partial rows list what each one cut
  int tile_queries = 1;       // of the forward kernel
  int queries_at_a_time = 1;  // of one sequence
  int heads_at_a_time = 1;    // of one query
  int stretches = 1;          // of columns in a row, each for a warp of its own
  int lane_bits = 5;          // 2^lane_bits lanes read a stretch of one part, four columns each

  [[nodiscard]] TILEWISE_INLINE core::u32 warps_per_candidate() const {
    return queries_at_a_time * heads_at_a_time * stretches;
  }
};

struct JoinParameters {
  core::AttentionProblem problem;
  Routes routes;
  JoinSchedule schedule;
  PartialRows partials;
};

struct CombineParameters {
  core::AttentionProblem problem;
  SplitResults results;
  int splits = 0;
};

template <int kCapacity>
struct MergeParameters {
  core::MergeProblem problem;
  int count = 0;
  core::Partial parts[kCapacity];
};

inline constexpr int kRowKernelThreads = 128;

}  // namespace tilewise::kernels
