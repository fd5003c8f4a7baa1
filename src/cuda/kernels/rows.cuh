// For the small kernels that give each row a warp.
#pragma once

#include "cuda/kernels/parameters.hpp"
#include "cuda/ptx/warp.cuh"

namespace tilewise::kernels {

struct RowPlace {
  int batch, head, row;
};

// Calls visit(index) for this warp's share of the rows.
template <class Visitor>
TILEWISE_INLINE void for_each_row(core::i64 count, const Visitor& visit) {
  using core::i64;
  constexpr int kWarps = kRowKernelThreads / ptx::kWarpThreads;
  for (i64 index = i64{blockIdx.x} * kWarps + ptx::warp(); index < count;
       index += i64{gridDim.x} * kWarps) {
    visit(index);
  }
}

// The same with visit(index, place), in the order (batch, head, row).
template <class Visitor>
TILEWISE_INLINE void for_each_row(int batches, int heads, int rows, const Visitor& visit) {
  using core::i64;
  for_each_row(i64{batches} * heads * rows, [&](i64 index) {
    const i64 strip = index / rows;
    visit(index, RowPlace{static_cast<int>(strip / heads), static_cast<int>(strip % heads),
                          static_cast<int>(index - strip * rows)});
  });
}

template <class Scalar>
TILEWISE_INLINE Scalar warp_sum(Scalar value) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) {
    value += ptx::from_lane_xor(value, distance);
  }
  return value;
}

}  // namespace tilewise::kernels
