#pragma once

#include "cpu/kernel/multiply.hpp"
#include "cpu/kernel/panel.hpp"

namespace tilewise::cpu::TILEWISE_ISA {

// The packing in which operands are held as the scalars that are computed with.
template <class Scalar>
struct Unpacked : MultiplyAdd<Scalar> {
  static constexpr int kPerWord = 1;

  static void read_words(const RowList& rows, Scalar* to, int stride) {
    read_rows(rows, to, stride);
  }

  static const Scalar* as_words(const Scalar* scalars) { return scalars; }

  TILEWISE_INLINE static Vector<Scalar> line_of(const Vector<Scalar>* lines) { return *lines; }

  static void scale_words(Scalar* words, int count, Scalar factor) {
    for (int at = 0; at < count; at += kLanes<Scalar>) {
      store(words + at, load(words + at) * factor);
    }
  }

  static void pack_lines(Scalar* /*lines*/, int /*count*/, int /*size*/, int /*stride*/,
                         Scalar* /*to*/) {}
};

}  // namespace tilewise::cpu::TILEWISE_ISA
