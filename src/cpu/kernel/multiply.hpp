// The micro-kernel behind the matrix products.
#pragma once

#include "cpu/kernel/vector.hpp"

namespace tilewise::cpu::TILEWISE_ISA {

// Strides count words.
template <class Word>
struct Operands {
  const Word* a;  // read a word at a time, and broadcast
  i64 a_row_stride;
  i64 a_step;
  const Word* b;  // read a vector at a time
  i64 b_step;
  int steps;  // at least one
};

template <class ScalarType>
struct MultiplyAdd {
  using Scalar = ScalarType;
  using Word = ScalarType;

  TILEWISE_INLINE static Vector<Scalar> step(Vector<Scalar> sum, Vector<Word> a, Vector<Word> b) {
    return a * b + sum;
  }
};

template <class Arithmetic, int Rows, int Vectors>
TILEWISE_INLINE void multiply_step(Vector<typename Arithmetic::Scalar> (&sums)[Rows][Vectors],
                                   const typename Arithmetic::Word* a, i64 a_row_stride,
                                   const typename Arithmetic::Word* b) {
  using Word = typename Arithmetic::Word;
  Vector<Word> line[Vectors];
  TILEWISE_UNROLL
  for (int vector = 0; vector < Vectors; ++vector) {
    line[vector] = load(b + vector * kLanes<Word>);
  }
  TILEWISE_UNROLL
  for (int row = 0; row < Rows; ++row) {
    const Vector<Word> factor = splat(load_as<Word>(a + row * a_row_stride));
    TILEWISE_UNROLL
    for (int vector = 0; vector < Vectors; ++vector) {
      sums[row][vector] = Arithmetic::step(sums[row][vector], factor, line[vector]);
    }
  }
}

// Sums a[row][step] * b[step][vector] over the steps, in Rows x Vectors registers, and hands each
// sum to finish(row, vector, sum).
template <class Arithmetic, int Rows, int Vectors, class Finish>
TILEWISE_INLINE void multiply(const Operands<typename Arithmetic::Word>& operands,
                              const Finish& finish) {
  Vector<typename Arithmetic::Scalar> sums[Rows][Vectors];
  TILEWISE_UNROLL
  for (auto& row : sums) {
    clear(row);
  }
  const auto* a = operands.a;
  const auto* b = operands.b;
  int steps = operands.steps;
  do {
    multiply_step<Arithmetic>(sums, a, operands.a_row_stride, b);
    a += operands.a_step;
    b += operands.b_step;
  } while (--steps != 0);
  TILEWISE_UNROLL
  for (int row = 0; row < Rows; ++row) {
    TILEWISE_UNROLL
    for (int vector = 0; vector < Vectors; ++vector) {
      finish(row, vector, sums[row][vector]);
    }
  }
}

}  // namespace tilewise::cpu::TILEWISE_ISA
