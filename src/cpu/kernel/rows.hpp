// Moves rows between callers' tensors, of any type, stride and alignment, and scratch memory.
#pragma once

#include "core/strided.hpp"
#include "cpu/kernel/vector.hpp"
#include "cpu/kernels.hpp"

namespace tilewise::cpu::TILEWISE_ISA {

using Address = const std::byte*;

// Rows are converted this many columns at a time, so scratch rows are padded to a multiple.
inline constexpr int kColumnStep = kLanes<float>;

TILEWISE_INLINE constexpr int padded(int columns) { return round_up(columns, kColumnStep); }

// An odd number of cache lines, so that a column of a tile falls into all sets of the cache.
template <class T>
TILEWISE_INLINE constexpr int scratch_stride(int columns) {
  constexpr int kPerLine = kCacheLine / static_cast<int>(sizeof(T));
  return (ceil_div(padded(columns), kPerLine) | 1) * kPerLine;
}

TILEWISE_INLINE std::byte* address_of(const core::Strided& tensor, i64 index) {
  return static_cast<std::byte*>(tensor.data) + index * core::size_of(tensor.type);
}

// Rows of one tensor, wherever they lie. A null address stands for a row of zeros.
struct RowList {
  const core::Strided& tensor;
  const Address* addresses;
  int count;
  int columns;
};

// Converts the rows and pads them with zeros. T is float or double, or u16 for the bits of BF16.
template <class T>
void read_rows(const RowList& rows, T* to, i64 to_stride);

// `from` is padded.
template <class Scalar>
void write_row(const Scalar* from, int columns, const core::Strided& tensor, i64 index);

template <class Scalar>
Scalar read_element(const core::Strided& tensor, i64 index);

// To a tensor of Float32 or Float64.
template <class Scalar>
TILEWISE_INLINE void write_element(Scalar value, const core::Strided& tensor, i64 index) {
  if (tensor.type == core::Element::Float64) {
    store(address_of(tensor, index), static_cast<double>(value));
  } else {
    store(address_of(tensor, index), static_cast<float>(value));
  }
}

}  // namespace tilewise::cpu::TILEWISE_ISA
