// Loads a tile of a dense bias or mask.
#pragma once

#include "cpu/kernel/rows.hpp"

namespace tilewise::cpu::TILEWISE_ISA {

// As in a padding mask.
TILEWISE_INLINE bool is_one_row(const RowList& rows) {
  int same = 1;
  while (same < rows.count && rows.addresses[same] == rows.addresses[0]) {
    ++same;
  }
  return same == rows.count;
}

// Reads one tensor row for each of the panel's rows, and lays them out as scores are:
// to[column * width + row]. `staging` holds a vector's worth of rows.
template <class Scalar>
void read_transposed(const RowList& rows, Scalar* staging, Scalar* to) {
  const int width = rows.count;
  constexpr int kStep = kLanes<Scalar>;
  const int stride = padded(rows.columns);
  if (width >= kStep && is_one_row(rows)) {
    read_rows({rows.tensor, rows.addresses, 1, rows.columns}, staging, stride);
    for (int column = 0; column < stride; ++column) {
      for (int row = 0; row < width; row += kStep) {
        store(to + column * width + row, splat(staging[column]));
      }
    }
    return;
  }
  for (int first = 0; first < width; first += kStep) {
    const int count = lesser(width, kStep);
    read_rows({rows.tensor, rows.addresses + first, count, rows.columns}, staging, stride);
    if (count == kStep) {
      transpose(staging, stride, count, stride, to + first, width);
      continue;
    }
    for (int row = 0; row < count; ++row) {
      for (int column = 0; column < stride; ++column) {
        to[column * width + row] = staging[row * stride + column];
      }
    }
  }
}

}  // namespace tilewise::cpu::TILEWISE_ISA
