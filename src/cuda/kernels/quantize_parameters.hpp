#pragma once

#include "cuda/kernels/schedule.hpp"

namespace tilewise::kernels {

// The scales of quantised inputs: one for each block of each head's rows, which are counted from
// their sequence's start.
struct BlockScales {
  static constexpr int kRows = 128;

  float* queries = nullptr;          // null when the inputs were not quantised here
  float* keys_and_values = nullptr;  // in pairs
  core::u32 query_blocks = 0;        // of one head of one slab
  core::u32 key_blocks = 0;

  template <Side kSide>
  [[nodiscard]] TILEWISE_INLINE core::u32 first_of(const core::AttentionProblem& problem,
                                                   const Work& work, int query_head) const {
    constexpr bool kOfKeys = kSide == Side::Keys;
    const core::u32 blocks = kOfKeys ? key_blocks : query_blocks;
    const core::u32 head = kOfKeys ? query_head / problem.group_size() : query_head;
    if (problem.batch.packed()) {
      const int start = kOfKeys ? work.sequence.k_start : work.sequence.q_start;
      return head * blocks + first_tile_of(work.place, start, kRows);
    }
    return (work.batch * (kOfKeys ? problem.kv_heads : problem.heads) + head) * blocks;
  }
};

struct QuantizeConfig {
  core::Element type = core::Element::BFloat16;
  int head_dim = 0;  // both rounded up to 32
  int value_dim = 0;
  bool reads_vectors = true;

  // Each holds up to 64 numbers of a block.
  [[nodiscard]] TILEWISE_INLINE constexpr int threads() const {
    return 2 * core::greater(head_dim, value_dim);
  }
};

// A block of threads takes a block of rows: first those of Q, then of K, then of V.
struct QuantizeParameters {
  core::AttentionProblem problem;
  Schedule query_blocks, key_blocks;
  core::Strided q, k, v;  // the results, whose rows are as wide as the configuration says
  BlockScales scales;
};

}  // namespace tilewise::kernels
