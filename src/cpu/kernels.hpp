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
};

struct KernelTable {
  Kernels single_precision;  // for FP16, BF16 and FP32
  Kernels double_precision;
};

}  // namespace tilewise::cpu
