#pragma once

#include "cuda/tile/block_loader.cuh"
#include "cuda/tile/fragments.cuh"

namespace tilewise::tile {

// A thread's two rows of FP32, read from global memory whenever needed. It serves where shared
// memory is too small to keep them.
struct GlobalRows {
  const float* rows[2];
  int columns[2];  // none if the row does not exist
  i64 column_stride;

  // The `part`th sixteen rows, with `source_of` as for start_loading.
  template <class SourceOf>
  TILEWISE_INLINE static GlobalRows of(const core::Strided& tensor, int columns, int part,
                                       const SourceOf& source_of) {
    const auto upper = source_of(part * kWarpRows - own_row() + fragment_row(ptx::lane(), 0));
    const auto lower = source_of(part * kWarpRows - own_row() + fragment_row(ptx::lane(), 1));
    return {{static_cast<const float*>(upper.address), static_cast<const float*>(lower.address)},
            {upper.exists ? columns : 0, lower.exists ? columns : 0},
            tensor.column_stride};
  }

  [[nodiscard]] TILEWISE_INLINE Fragment<4> left(int /*row*/, int step) const {
    Fragment<4> left;
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      const int column = step * 8 + word / 2 * 4 + ptx::lane() % 4;
      left.words[word] = __float_as_uint(
          column < columns[word % 2] ? __ldg(rows[word % 2] + column * column_stride) : 0);
    }
    return left;
  }
};

}  // namespace tilewise::tile
