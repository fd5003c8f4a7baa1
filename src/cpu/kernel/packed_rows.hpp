// Lays a tensor's rows out for the products, in a packing's words, without widening them first.
#pragma once

#include "cpu/kernel/rows.hpp"

namespace tilewise::cpu::TILEWISE_ISA {

// Of a row, in whole vectors. Those past its padding hold anything.
template <class Packing>
TILEWISE_INLINE constexpr int row_words(int columns) {
  return round_up(padded(columns) / Packing::kPerWord, kLanes<typename Packing::Scalar>);
}

// to[word * rows.count + row], for whole vectors of rows. `staging` holds one vector of them.
template <class Packing, class Scalar>
void read_by_column(const RowList& rows, Scalar* staging, Scalar* to) {
  const int words = row_words<Packing>(rows.columns);
  for (int first = 0; first < rows.count; first += kLanes<Scalar>) {
    Packing::read_words({rows.tensor, rows.addresses + first, kLanes<Scalar>, rows.columns},
                        staging, words);
    transpose(staging, words, kLanes<Scalar>, words, to + first, rows.count);
  }
}

// From what read_words left to lines whose words run along the rows.
template <class Packing, class Scalar>
void pair_rows(const Scalar* rows, int count, int columns, int stride, Scalar* to) {
  for (int row = 0; row < count; row += Packing::kPerWord, to += stride) {
    for (int column = 0; column < padded(columns); column += kColumnStep) {
      Packing::copy_line(rows + row * stride, stride, column, to + column);
    }
  }
}

}  // namespace tilewise::cpu::TILEWISE_ISA
