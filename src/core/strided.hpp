#pragma once

#include "core/base.hpp"

namespace tilewise::core {

// In the order of the public DType.
enum class Element : u8 { Float16, BFloat16, Float32, Float64, Int32, Int64, Bool, Float8E4M3 };

TILEWISE_INLINE constexpr int size_of(Element type) {
  switch (type) {
    case Element::Bool:
    case Element::Float8E4M3:
      return 1;
    case Element::Float16:
    case Element::BFloat16:
      return 2;
    case Element::Float32:
    case Element::Int32:
      return 4;
    default:
      return 8;
  }
}

// Any tensor as kernels see it, with strides in elements. A broadcast or missing dimension has
// stride 0. Columns are the head dimension of Q, K, V and O, and the keys of a bias or mask.
// Packed tensors have batch stride 0, and a sequence's rows start at its offset.
struct Strided {
  void* data = nullptr;
  i64 batch_stride = 0;
  i64 head_stride = 0;
  i64 row_stride = 0;
  i64 column_stride = 0;
  Element type = Element::Float32;

  [[nodiscard]] TILEWISE_INLINE constexpr i64 index(i64 batch, i64 head, i64 row = 0,
                                                    i64 column = 0) const {
    return batch * batch_stride + head * head_stride + row * row_stride + column * column_stride;
  }

  template <class T>
  [[nodiscard]] TILEWISE_INLINE T* at(i64 batch, i64 head, i64 row = 0, i64 column = 0) const {
    return static_cast<T*>(data) + index(batch, head, row, column);
  }
};

}  // namespace tilewise::core
