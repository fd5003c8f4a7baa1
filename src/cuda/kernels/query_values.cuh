// Gives each score of a backward tile the numbers that belong to its query (see QueryArray).
#pragma once

#include "cuda/kernels/backward_parameters.hpp"
#include "cuda/tile/thread_rows.cuh"
#include "cuda/tile/tiles.cuh"

namespace tilewise::kernels {

// A warp has kColumns of the tile's kPitch columns.
template <bool kKeyMajor, int kColumns, int kPitch>
class QueryValues;

// Queries are rows: a thread keeps its two in registers.
template <int kColumns, int kPitch>
class QueryValues<false, kColumns, kPitch> {
 public:
  TILEWISE_INLINE void begin(const QueryTiles& tiles, core::i64 first_tile,
                             const tile::ThreadRows& rows) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int query = rows.index[half];
      const float* source = tiles.arrays_of(first_tile + query / tiles.rows) + query % tiles.rows;
#pragma unroll
      for (int array = 0; array < kQueryArrays; ++array) {
        values_[array][half] = source[array * tiles.rows];
      }
    }
  }

  [[nodiscard]] TILEWISE_INLINE float at(const float* /*staged*/, QueryArray array, int half,
                                         int /*element*/) const {
    return values_[array][half];
  }

  [[nodiscard]] TILEWISE_INLINE bool any_is_huge(const float* /*staged*/) const {
    return ptx::any_lane(values_[kExact][0] != 0 || values_[kExact][1] != 0);
  }

 private:
  float values_[kQueryArrays][2];
};

// Queries are columns: their arrays arrive in shared memory with each tile.
template <int kColumns, int kPitch>
class QueryValues<true, kColumns, kPitch> {
 public:
  [[nodiscard]] TILEWISE_INLINE float at(const float* staged, QueryArray array, int /*half*/,
                                         int element) const {
    const auto* pairs = reinterpret_cast<const float2*>(staged + array * kPitch);
    const float2 pair = pairs[element / 2 * 4 + ptx::lane() % 4];
    return element % 2 == 0 ? pair.x : pair.y;
  }

  [[nodiscard]] TILEWISE_INLINE bool any_is_huge(const float* staged) const {
    static_assert(kColumns <= 128);
    const auto* quads = reinterpret_cast<const uint4*>(staged + kExact * kPitch);
    const uint4 bits = quads[min(ptx::lane(), kColumns / 4 - 1)];
    return ptx::any_lane((bits.x | bits.y | bits.z | bits.w) != 0);
  }
};

}  // namespace tilewise::kernels
