#pragma once

#include "core/batch.hpp"
#include "cuda/ptx/warp.cuh"
#include "cuda/tile/layout.hpp"

namespace tilewise::tile {

// The two rows of a tile of scores that a thread holds: queries, or keys if it is transposed.
// A row that does not exist repeats the last one that does.
struct ThreadRows {
  int batch;
  core::Sequence sequence;
  int head[2];
  int index[2];  // from the sequence's start
  bool exists[2];

  // For a warp's 16 rows from `first_row` on. Row r is index r / pack of head `head + r % pack`.
  TILEWISE_INLINE static ThreadRows of(int batch, const core::Sequence& sequence, int head,
                                       int first_row, int end_row, core::u32 pack) {
    ThreadRows rows = {batch, sequence};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_row + fragment_row(ptx::lane(), half);
      const core::u32 nearest = min(row, end_row - 1);
      rows.exists[half] = row < end_row;
      rows.head[half] = head + static_cast<int>(nearest % pack);
      rows.index[half] = static_cast<int>(nearest / pack);
    }
    return rows;
  }
};

}  // namespace tilewise::tile
