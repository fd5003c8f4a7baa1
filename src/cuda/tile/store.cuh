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
    if constexpr (ptx::kArchitecture >= 90) {
      ptx::store_matrices(ptx::shared_address(slot(lane / 8 % kBlocks, lane % 8)), pairs);
    } else {
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        ptx::store_shared(ptx::shared_address(slot(block, lane / 4) + lane % 4 * 4), pairs[block]);
      }
    }
    __syncwarp();
    ptx::load_shared(pairs, ptx::shared_address(slot(first / 8, lane / 4) + first % 8 * 2));
    __syncwarp();
    // Hopper's ptxas would work the address out again in each branch; the others spill without one.
    const bool exists = column + first < columns;
    if (ptx::kArchitecture == 90 || exists) {
      ptx::store_global_if(exists, row + column + first, pairs);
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

// For one lane, of which `count` may be fewer. Memory is slow to take part of a sector.
template <Element kType>
TILEWISE_INLINE void store_four(Stored<kType>* first, const float (&values)[4], int count,
                                i64 column_stride) {
  struct alignas(4 * core::size_of(kType)) Four {
    Stored<kType> elements[4];
  } four;
#pragma unroll
  for (int offset = 0; offset < 4; ++offset) {
    four.elements[offset] = narrow<kType>(values[offset]);
  }
  if (count >= 4 && column_stride == 1 && reinterpret_cast<u64>(first) % sizeof(four) == 0) {
    *reinterpret_cast<Four*>(first) = four;
  } else {
#pragma unroll
    for (int offset = 0; offset < 4; ++offset) {
      ptx::store_global_if(offset < count, first + offset * column_stride, four.elements[offset]);
    }
  }
}

template <Element kType>
TILEWISE_INLINE void store_pair(Stored<kType>* address, float first, float second) {
  if constexpr (kType == Element::Float32) {
    *reinterpret_cast<float2*>(address) = {first, second};
  } else {
    *reinterpret_cast<u32*>(address) = ptx::pack<kType>(first, second);
  }
}

template <Element kType, int kColumns>
TILEWISE_INLINE void store_row_in_pairs(Accumulator<kColumns>& source, int half, Stored<kType>* row,
                                        int columns) {
#pragma unroll
  for (int element = 0; element < Accumulator<kColumns>::kPerRow; element += 2) {
    const int column = fragment_column(ptx::lane(), element);
    if (column < columns) {
      store_pair<kType>(row + column, source.at(half, element), source.at(half, element + 1));
    }
  }
}

// The widest stores that the row's alignment and the scratch allow.
template <Element kType, bool kAligned, int kScratchBytes, int kColumns>
TILEWISE_INLINE void store_row(Accumulator<kColumns>& source, int half, Stored<kType>* row,
                               int columns, i64 column_stride, u8* scratch) {
  if constexpr (!kAligned) {
    store_row_in_elements<kType>(source, half, row, columns, column_stride);
  } else if constexpr (kScratchBytes == 0 || kType == Element::Float32) {
    store_row_in_pairs<kType>(source, half, row, columns);
  } else {
    constexpr int kBlocks = kScratchBytes >= 512 && kColumns % 32 == 0 ? 4 : 2;
    store_row_in_vectors<kType, kBlocks>(source, half, row, columns, scratch);
  }
}

}  // namespace tilewise::tile
