// FP32 sums in global memory, to which many blocks add. A slice is a warp's 16 rows of an
// accumulator, kept in the order in which its lanes add their registers.
#pragma once

#include "cuda/tile/tiles.cuh"

namespace tilewise::tile {

// Eight columns take 128 floats: four for each lane in turn, or else 32 for each register.
inline constexpr bool kAddsFours = ptx::kArchitecture >= 90;

// `columns` is rounded up to eights.
template <int kColumns>
TILEWISE_INLINE void add_slice(const Accumulator<kColumns>& source, float* slice,
                               int columns = kColumns) {
  float* own = ptx::opaque(slice + ptx::lane() * (kAddsFours ? 4 : 1));
#pragma unroll
  for (int index = 0; index < kColumns / 2; index += kAddsFours ? 4 : 1) {
    if (index / 4 * 8 >= columns) {
      return;
    }
    if constexpr (kAddsFours) {
      ptx::add_four_to_global(own + 32 * index, &source.values[index]);
    } else {
      ptx::add_to_global(own + 32 * index, source.values[index]);
    }
  }
}

// Those past `columns`, rounded up to eights, are zero.
template <int kColumns>
TILEWISE_INLINE void load_slice(Accumulator<kColumns>& destination, const float* slice,
                                int columns = kColumns) {
#pragma unroll
  for (int index = 0; index < kColumns / 2; index += kAddsFours ? 4 : 1) {
    const bool exists = index / 4 * 8 < columns;
    const float* first = slice + 32 * index;
    if constexpr (kAddsFours) {
      const auto* four = reinterpret_cast<const float4*>(first) + ptx::lane();
      destination.set_block(index / 4, exists ? __ldcs(four) : float4{});
    } else {
      destination.values[index] = exists ? __ldcs(first + ptx::lane()) : 0;
    }
  }
}

}  // namespace tilewise::tile
