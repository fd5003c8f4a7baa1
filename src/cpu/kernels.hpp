// The boundary between code built once and code built for each instruction set (kernel/).
// It holds plain data only: an inline function used on both sides could be linked from either.
#pragma once

#include <cstddef>

#include "core/problem.hpp"

namespace tilewise::cpu {

inline constexpr int kCacheLine = 64;
inline constexpr int kTileKeysStep = 64;
inline constexpr int kMaxTileKeys = 256;

// What holds for all blocks of a forward call.
struct Tiling {
  int most_rows = 0;  // of all a block's KV heads, in whole panels
  int most_heads = 0;
  int most_tile_keys = 0;
  bool narrow = true;  // whether few rows may take the narrow layout
};

// Rows that read the same keys. With G query heads to a KV head, row r is the group's head r % G,
// and query r / G of the sequence or, with members, the one query of member r / G.
struct Readers {
  int sequence = 0;
  const int* members = nullptr;
  core::Range keys;  // no row sees another
};

// Consecutive rows for some KV heads, and one part of their keys.
struct Block {
  Readers readers;
  core::Range kv_heads;
  core::i64 first_row = 0;
  int rows = 0;
  int tile_keys = 0;  // a multiple of kTileKeysStep
  int part = 0;
};

// In how many parts each of a sequence's rows is computed. Several take a record each.
struct RowParts {
  core::i64 first_record = 0;
  int count = 0;
};

struct ForwardCall {
  const core::AttentionProblem& problem;
  Tiling tiling;
  const RowParts* parts = nullptr;  // by sequence
  void* records = nullptr;
};

struct BackwardCall {
  const core::BackwardProblem& problem;
  int block_panels = 0;
  int tile_keys = 0;  // a multiple of kTileKeysStep
  // Where the gradients of the variant's parts are added up. One with a column stride has a scalar
  // for each element of the gradient; any other has a double for each head and query.
  core::Features::Gradients part_sums;
};

// One task of the backward pass, for one sequence and KV head. Panels and key tiles are dealt round
// into `shares` hands. In each of as many waves, a hand of panels meets another hand of tiles, so
// no two tasks of a wave add to the same gradient.
struct HeadTask {
  int sequence = 0;
  int kv_head = 0;
  int shares = 1;
  int share = 0;
  int wave = 0;
  void* sums = nullptr;  // the head's own, from its first wave to its last
};

struct BackwardKernels {
  std::size_t (*scratch_bytes)(const BackwardCall& call);
  std::size_t (*sums_bytes)(const BackwardCall& call, const core::Sequence& sequence, int shares);
  void (*differentiate)(const BackwardCall& call, const HeadTask& task, void* scratch);
  // Between any two floating types.
  void (*convert_row)(const core::Strided& from, core::i64 from_index, const core::Strided& to,
                      core::i64 to_index, int columns);
  // Rows are counted over (batch, row, head).
  void (*merge)(const core::MergeBackwardProblem& problem, core::i64 first_row, core::i64 end_row);
};

// One instruction set's code for one precision of arithmetic.
struct Kernels {
  int panel_rows;
  std::size_t (*scratch_bytes)(const core::AttentionProblem& problem, const Tiling& tiling);
  std::size_t (*partial_record_bytes)(const core::AttentionProblem& problem);
  void (*attend)(const ForwardCall& call, const Block& block, void* scratch);
  void (*join_parts)(const ForwardCall& call, const Block& block);
  // Rows are counted over (batch, row, head).
  void (*merge)(const core::MergeProblem& problem, const core::Partial* parts, int part_count,
                core::i64 first_row, core::i64 end_row);
  const BackwardKernels* backward;
};

struct KernelTable {
  Kernels single_precision;  // for FP16, BF16 and FP32
  Kernels double_precision;
};

}  // namespace tilewise::cpu
