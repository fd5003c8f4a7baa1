// Moves accumulators to global memory. Whole warps call these; a lane whose row does not exist
// passes 0 columns.
#pragma once

#include "cuda/tile/elements.cuh"
#include "cuda/tile/tiles.cuh"

namespace tilewise::tile {

// For contiguous rows that start and end on 16 bytes. A trip through `scratch` gives each lane
// neighbouring columns, so that a quad stores whole 32-byte sectors. One trip takes kBlocks blocks
// of eight columns, and 128 bytes of scratch for each.
template <Element kType, int kBlocks, int kColumns>
TILEWISE_INLINE void store_row_in_vectors(Accumulator<kColumns>& source, int half, u16* row,
                                          int columns, u8* scratch) {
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
  const int first = fragment_column(ptx::lane(), 0);
  Stored<kType>* pair = row + first * column_stride;
#pragma unroll
  for (int element = 0; element < Accumulator<kColumns>::kPerRow; ++element) {
    ptx::store_global_if(fragment_column(0, element) < columns - first,
                         pair + element % 2 * column_stride,
                         narrow<kType>(source.at(half, element)));
    pair += element % 2 * 8 * column_stride;
  }
}

template <Element kType, int kColumns>
TILEWISE_INLINE void store_row_in_pairs(Accumulator<kColumns>& source, int half, u16* row,
                                        int columns) {
#pragma unroll
  for (int element = 0; element < Accumulator<kColumns>::kPerRow; element += 2) {
    const int column = fragment_column(ptx::lane(), element);
    if (column < columns) {
      *reinterpret_cast<u32*>(row + column) =
          ptx::pack<kType>(source.at(half, element), source.at(half, element + 1));
    }
  }
}

// The widest stores that the row's alignment and the scratch allow.
template <Element kType, bool kAligned, int kScratchBytes, int kColumns>
TILEWISE_INLINE void store_row(Accumulator<kColumns>& source, int half, u16* row, int columns,
                               i64 column_stride, u8* scratch) {
  if constexpr (!kAligned) {
    store_row_in_elements<kType>(source, half, row, columns, column_stride);
  } else if constexpr (kScratchBytes == 0) {
    store_row_in_pairs<kType>(source, half, row, columns);
  } else {
    constexpr int kBlocks = kScratchBytes >= 512 && kColumns % 32 == 0 ? 4 : 2;
    store_row_in_vectors<kType, kBlocks>(source, half, row, columns, scratch);
  }
}

// A slice is a warp's 16 rows of an accumulator, kept in the order of its registers.

// Waits until the scratch of the last add_slice_to_global may be written again.
TILEWISE_INLINE void reclaim_slice() {
  ptx::wait_for_bulk_reads();
  __syncwarp();
}

template <int kColumns>
TILEWISE_INLINE void add_slice_to_global(const Accumulator<kColumns>& source, float* slice,
                                         u8* scratch) {
  reclaim_slice();
#pragma unroll
  for (int block = 0; block < kColumns / 8; ++block) {
    const float* four = &source.values[4 * block];
    reinterpret_cast<float4*>(scratch)[32 * block + ptx::lane()] = {four[0], four[1], four[2],
                                                                    four[3]};
  }
  ptx::fence_async_proxy();
  __syncwarp();
  if (ptx::elect_one()) {
    ptx::bulk_add(slice, ptx::shared_address(scratch), kWarpRows * kColumns * sizeof(float));
  }
}

template <int kColumns>
TILEWISE_INLINE void load_slice(Accumulator<kColumns>& destination, const float* slice) {
#pragma unroll
  for (int block = 0; block < kColumns / 8; ++block) {
    const float4 four = __ldcs(reinterpret_cast<const float4*>(slice) + 32 * block + ptx::lane());
    float* values = &destination.values[4 * block];
    values[0] = four.x;
    values[1] = four.y;
    values[2] = four.z;
    values[3] = four.w;
  }
}

}  // namespace tilewise::tile
