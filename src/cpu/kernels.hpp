// The boundary between code built once and code built for each instruction set (kernel/).
// It holds plain data only: an inline function used on both sides could be linked from either.
#pragma once

#include <cstddef>

#include "core/problem.hpp"

namespace tilewise::cpu {

inline constexpr int kCacheLine = 64;
inline constexpr int kTileKeysStep = 64;
inline constexpr int kMaxTileKeys = 256;

struct Tiling {
  int block_rows = 0;   // a multiple of Kernels::panel_rows
  int block_heads = 1;  // KV heads
  int tile_keys = 0;    // a multiple of kTileKeysStep
  int splits = 1;
  bool narrow = true;  // whether sequences with few rows may take the narrow layout
};

// Consecutive rows of one sequence for some KV heads, and one share of their keys. With a group of
// G query heads to a KV head, row r is query r / G of the group's head r % G.
struct Block {
  int sequence = 0;
  core::Range kv_heads;
  core::i64 first_row = 0;
  int rows = 0;
  int split = 0;
};

struct ForwardCall {
  const core::AttentionProblem& problem;
  Tiling tiling;
  void* partials = nullptr;  // when keys are split: one record for each row and split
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
  void (*join_splits)(const ForwardCall& call, const Block& block);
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
