// Writes one of a thread's two accumulator rows to global memory. Whole warps call these; a lane
// whose row does not exist passes 0 columns.
#pragma once

#include "cuda/tile/elements.cuh"
#include "cuda/tile/tiles.cuh"

namespace tilewise::tile {

// For contiguous rows that start and end on 16 bytes. A trip through `scratch` gives each lane
// neighbouring columns, so that a quad stores whole 32-byte sectors.
template <Element kType, int kScratchBytes, int kColumns>
TILEWISE_INLINE void store_row_in_vectors(Accumulator<kColumns>& source, int half, u16* row,
                                          int columns, u8* scratch) {
  constexpr int kBlocks = kScratchBytes / 128;  // of eight columns, in one trip
  static_assert(kColumns % (8 * kBlocks) == 0);
  const auto slot = [&](int block, int matrix_row) {
    return scratch + block * 128 + (matrix_row ^ (block * 8 / kBlocks)) * 16;
  };
  const int lane = ptx::lane();
  const int first = lane % 4 * 2 * kBlocks;

#pragma unroll
  for (int column = 0; column < kColumns; column += 8 * kBlocks) {
    u32 pairs[kBlocks];
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const int element = column / 4 + 2 * block;
      pairs[block] = ptx::pack<kType>(source.at(half, element), source.at(half, element + 1));
    }
    ptx::store_matrices(ptx::shared_address(slot(lane / 8 % kBlocks, lane % 8)), pairs);
    __syncwarp();
    ptx::load_shared(pairs, ptx::shared_address(slot(first / 8, lane / 4) + first % 8 * 2));
    __syncwarp();
    if (column + first < columns) {
      ptx::store_global(row + column + first, pairs);
    }
  }
}

template <Element kType, int kColumns>
TILEWISE_INLINE void store_row_in_elements(Accumulator<kColumns>& source, int half,
                                           Stored<kType>* row, int columns, i64 column_stride) {
#pragma unroll
  for (int element = 0; element < Accumulator<kColumns>::kPerRow; ++element) {
    const int column = fragment_column(ptx::lane(), element);
    if (column < columns) {
      row[column * column_stride] = narrow<kType>(source.at(half, element));
    }
  }
}

}  // namespace tilewise::tile
