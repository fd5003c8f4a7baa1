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
  // With tall micro-kernels, a head dimension of 64 or 128 would be cut into thin strips, which
  // load too much for each multiplication. Shorter ones have room for one more vector.
  static constexpr int kBroadVectors = kPanelVectors + 1;
  static constexpr int kBroadRows = 3 * kMicroRows / 4;
  static constexpr bool kHasBroadStrips = kMicroRows == 8;

  template <bool Adds>
  [[gnu::noinline]] static void by_strips(const Matrix<Scalar>& to, Factors operands, Scalar factor,
                                          Prefetcher& prefetcher) {
    Matrix<Scalar> rest = to;
    for (int left = to.columns / kLanes<Scalar>; left > 0;) {
      int vectors = ceil_div(left, ceil_div(left, kPanelVectors));
      if (Adds && kHasBroadStrips && left % kBroadVectors == 0) {
        vectors = kBroadVectors;
        broad_strip(rest, operands, prefetcher);
      } else {
        strip_of<Adds>(vectors, rest, operands, factor, prefetcher);
      }
      rest.data += vectors * kLanes<Scalar>;
      operands.b += vectors * kLanes<Scalar>;
      left -= vectors;
    }
  }

  static void broad_strip(const Matrix<Scalar>& to, Factors operands, Prefetcher& prefetcher) {
    if constexpr (kHasBroadStrips) {
      const int rows = to.rows / (2 * kBroadRows) * 2 * kBroadRows;
      strip<true, kBroadRows, kBroadVectors>({to.data, rows, to.columns}, operands, 1, prefetcher);
      operands.a += rows * operands.a_row_stride;
      strip<true, kMicroRows / 2, kBroadVectors>(
          {to.data + rows * to.columns, to.rows - rows, to.columns}, operands, 1, prefetcher);
    }
  }

  template <bool Adds, int Vectors = kPanelVectors>
  static void strip_of(int vectors, const Matrix<Scalar>& to, const Factors& operands,
                       Scalar factor, Prefetcher& prefetcher) {
    if (vectors == Vectors) {
      strip<Adds, kMicroRows, Vectors>(to, operands, factor, prefetcher);
    } else if constexpr (Vectors > 1) {
      strip_of<Adds, Vectors - 1>(vectors, to, operands, factor, prefetcher);
    }
  }

  template <bool Adds, int Rows, int Vectors>
  [[gnu::noinline]] static void strip(const Matrix<Scalar>& to, Factors operands, Scalar factor,
                                      Prefetcher& prefetcher) {
    const i64 stride = to.columns;
    Scalar* const end = to.data + to.rows * stride;
    for (Scalar* first = to.data; first != end; first += Rows * stride) {
      prefetcher.step();
      multiply<Arithmetic, Rows, Vectors>(
          operands, [=](int row, int vector, Vector<Scalar> sum) TILEWISE_INLINE_LAMBDA {
            Scalar* const at = first + row * stride + vector * kLanes<Scalar>;
            store(at, Adds ? load(at) + sum : sum * factor);
          });
      operands.a += Rows * operands.a_row_stride;
    }
  }
};

}  // namespace tilewise::cpu::TILEWISE_ISA
