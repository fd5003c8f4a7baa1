// Which tiles a block mask or a dense mask leaves empty, and which need no masking.
#pragma once

#include "core/problem.hpp"

namespace tilewise::core {

// What a tile inside the band needs.
struct Sight {
  bool visited = true;
  bool mixed = false;  // some of its blocks are not listed
  bool masked = true;  // the variant may hide some of it
};

// Queries and keys count from the sequence's start, and no range is empty.
TILEWISE_INLINE Sight sight_of(const AttentionProblem& problem, int batch, const Sequence& sequence,
                               Range heads, Range queries, Range keys) {
  if (!problem.is_sparse()) {
    return {};
  }
  const Coverage layout = problem.blocks.cover(batch, heads, queries, keys);
  const Coverage mask = problem.mask_blocks.cover(
      batch, heads, {sequence.q_start + queries.begin, sequence.q_start + queries.end},
      {sequence.k_start + keys.begin, sequence.k_start + keys.end});
  const bool by_mask =
      problem.features.get<Mask>().enabled() && !(mask.all_listed && mask.all_full);
  const bool by_user = problem.features.get<UserVariant>().hides && !layout.all_full;
  return {layout.any_listed && mask.any_listed, !layout.all_listed, by_mask || by_user};
}

// Makes a block map of a dense mask, with no more blocks than the mask's own shape needs.
struct MaskSummary {
  Strided mask;
  int batches = 0;
  int heads = 0;
  int queries = 0;
  int keys = 0;
  BlockMap map;

  struct Block {
    const u8* corner;
    int queries;
    int keys;
  };

  TILEWISE_INLINE static MaskSummary of(const AttentionProblem& problem, int block_queries,
                                        int block_keys) {
    const Strided& mask = problem.features.get<Mask>().operand;
    const auto size = [](i64 stride, int whole) { return stride == 0 ? 1 : whole; };
    MaskSummary summary = {mask,
                           size(mask.batch_stride, problem.batch.sequences),
                           size(mask.head_stride, problem.heads),
                           size(mask.row_stride, problem.batch.q_rows),
                           size(mask.column_stride, problem.batch.k_rows),
                           {}};
    BlockMap& map = summary.map;
    map.block_queries = mask.row_stride == 0 ? kMaxLength : block_queries;
    map.block_keys = mask.column_stride == 0 ? kMaxLength : block_keys;
    map.rows = ceil_div(summary.queries, map.block_queries);
    map.columns = ceil_div(summary.keys, map.block_keys);
    const i64 head_stride = i64{map.rows} * map.columns;
    map.listed = map.full = {nullptr,
                             summary.batches == 1 ? 0 : summary.heads * head_stride,
                             summary.heads == 1 ? 0 : head_stride,
                             map.columns,
                             1,
                             Element::Bool};
    return summary;
  }

  [[nodiscard]] TILEWISE_INLINE i64 blocks() const {
    return i64{batches} * heads * map.rows * map.columns;
  }

  [[nodiscard]] TILEWISE_INLINE i64 bytes() const { return 2 * blocks(); }

  TILEWISE_INLINE void place(void* memory) {
    map.listed.data = memory;
    map.full.data = static_cast<u8*>(memory) + blocks();
  }

  [[nodiscard]] TILEWISE_INLINE Block block(i64 index) const {
    const int key = static_cast<int>(index % map.columns) * map.block_keys;
    const i64 row = index / map.columns;
    const int query = static_cast<int>(row % map.rows) * map.block_queries;
    const i64 strip = row / map.rows;
    return {mask.at<const u8>(strip / heads, strip % heads, query, key),
            lesser(queries - query, map.block_queries), lesser(keys - key, map.block_keys)};
  }

  TILEWISE_INLINE void record(i64 index, bool shows_any, bool hides_any) const {
    static_cast<u8*>(map.listed.data)[index] = static_cast<u8>(shows_any);
    static_cast<u8*>(map.full.data)[index] = static_cast<u8>(!hides_any);
  }
};

// Whether any of a word's bytes is 0.
TILEWISE_INLINE constexpr bool has_zero_byte(u64 word) {
  return ((word - 0x0101010101010101) & ~word & 0x8080808080808080) != 0;
}

}  // namespace tilewise::core
