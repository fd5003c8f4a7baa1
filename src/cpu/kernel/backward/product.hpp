// Whole matrix products, cut into calls of the micro-kernel.
#pragma once

#include "cpu/kernel/multiply.hpp"
#include "cpu/kernel/prefetcher.hpp"

namespace tilewise::cpu::TILEWISE_ISA {

template <class Scalar>
struct Matrix {
  Scalar* data;
  int rows;     // a multiple of kMicroRows
  int columns;  // whole vectors; also the stride
};

template <class Arithmetic>
class Product {
 public:
  using Scalar = typename Arithmetic::Scalar;
  using Factors = Operands<typename Arithmetic::Word>;

  static void assign(const Matrix<Scalar>& to, const Factors& operands, Scalar factor,
                     Prefetcher& prefetcher) {
    by_strips<false>(to, operands, factor, prefetcher);
  }

  // The product is summed from zero and then added, so rounding error grows slowly with length.
  static void add(const Matrix<Scalar>& to, const Factors& operands, Prefetcher& prefetcher) {
    by_strips<true>(to, operands, 1, prefetcher);
  }

 private:
  // Strips are of nearly equal width, as a thin one has too few sums to keep the processor busy.
  template <bool Adds>
  [[gnu::noinline]] static void by_strips(const Matrix<Scalar>& to, Factors operands, Scalar factor,
                                          Prefetcher& prefetcher) {
    Matrix<Scalar> rest = to;
    for (int left = to.columns / kLanes<Scalar>; left > 0;) {
      const int vectors = ceil_div(left, ceil_div(left, kPanelVectors));
      strip<Adds>(vectors, rest, operands, factor, prefetcher);
      rest.data += vectors * kLanes<Scalar>;
      operands.b += vectors * kLanes<Scalar>;
      left -= vectors;
    }
  }

  template <bool Adds, int Vectors = kPanelVectors>
  [[gnu::noinline]] static void strip(int vectors, const Matrix<Scalar>& to, Factors operands,
                                      Scalar factor, Prefetcher& prefetcher) {
    if constexpr (Vectors > 1) {
      if (vectors < Vectors) {
        return strip<Adds, Vectors - 1>(vectors, to, operands, factor, prefetcher);
      }
    }
    const i64 stride = to.columns;
    Scalar* const end = to.data + to.rows * stride;
    for (Scalar* first = to.data; first != end; first += kMicroRows * stride) {
      prefetcher.step();
      multiply<Arithmetic, kMicroRows, Vectors>(
          operands, [=](int row, int vector, Vector<Scalar> sum) TILEWISE_INLINE_LAMBDA {
            Scalar* const at = first + row * stride + vector * kLanes<Scalar>;
            store(at, Adds ? load(at) + sum : sum * factor);
          });
      operands.a += kMicroRows * operands.a_row_stride;
    }
  }
};

}  // namespace tilewise::cpu::TILEWISE_ISA
