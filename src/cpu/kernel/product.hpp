// Whole matrix products, cut into calls of the micro-kernel.
#pragma once

#include "cpu/kernel/multiply.hpp"
#include "cpu/kernel/prefetcher.hpp"

namespace tilewise::cpu::TILEWISE_ISA {

// A panel's width is a multiple of this too.
template <class Scalar>
inline constexpr int kRowStep = lesser(kMicroRows, kLanes<Scalar>);

template <class Scalar>
struct Matrix {
  Scalar* data;
  int rows;     // a multiple of kRowStep
  int columns;  // whole vectors; also the stride
};

template <class Arithmetic>
class Product {
 public:
  using Scalar = typename Arithmetic::Scalar;
  using Factors = Operands<typename Arithmetic::Word>;

  static void assign(const Matrix<Scalar>& to, const Factors& operands, Scalar factor,
                     Prefetcher& prefetcher) {
    by_strips(to, operands, Assign{factor}, prefetcher);
  }

  // The product is summed from zero and then added, so rounding error grows slowly with length.
  static void add(const Matrix<Scalar>& to, const Factors& operands, Prefetcher& prefetcher) {
    by_strips(to, operands, Add{}, prefetcher);
  }

  // Likewise, once each row has been multiplied by its factor.
  static void rescale_and_add(const Matrix<Scalar>& to, const Scalar* factors,
                              const Factors& operands, Prefetcher& prefetcher) {
    by_strips(to, operands, RescaleAndAdd{factors}, prefetcher);
  }

  static int fewest_strips(int columns) {
    return ceil_div(columns,
                    (kHasBroadStrips<Add> ? kBroadVectors : kPanelVectors) * kLanes<Scalar>);
  }

 private:
  using Real = Vector<Scalar>;

  // How a sum changes the vector `at`, which is in that row.
  struct Assign {
    Scalar factor;
    TILEWISE_INLINE Real operator()(const Scalar* /*at*/, int /*row*/, Real sum) const {
      return sum * factor;
    }
  };

  struct Add {
    TILEWISE_INLINE Real operator()(const Scalar* at, int /*row*/, Real sum) const {
      return load(at) + sum;
    }
  };

  struct RescaleAndAdd {
    const Scalar* factors;
    TILEWISE_INLINE Real operator()(const Scalar* at, int row, Real sum) const {
      return load(at) * factors[row] + sum;
    }
  };

  // With tall micro-kernels, a head dimension of 64 or 128 would be cut into thin strips, which
  // load too much for each multiplication. Shorter ones have room for one more vector.
  static constexpr int kBroadVectors = kPanelVectors + 1;
  static constexpr int kBroadRows = 3 * kMicroRows / 4;
  template <class Update>
  static constexpr bool kHasBroadStrips = kMicroRows == 8 && !std::is_same_v<Update, Assign>;

  template <class Update>
  [[gnu::noinline]] static void by_strips(const Matrix<Scalar>& to, Factors operands, Update update,
                                          Prefetcher& prefetcher) {
    Matrix<Scalar> rest = to;
    for (int left = to.columns / kLanes<Scalar>; left > 0;) {
      int vectors = ceil_div(left, ceil_div(left, kPanelVectors));
      if (kHasBroadStrips<Update> && left % kBroadVectors == 0) {
        vectors = kBroadVectors;
        broad_strip(rest, operands, update, prefetcher);
      } else {
        strip_of(vectors, rest, operands, update, prefetcher);
      }
      rest.data += vectors * kLanes<Scalar>;
      operands.b += vectors * kLanes<Scalar>;
      left -= vectors;
    }
  }

  template <class Update>
  static void broad_strip(const Matrix<Scalar>& to, const Factors& operands, Update update,
                          Prefetcher& prefetcher) {
    if constexpr (kHasBroadStrips<Update>) {
      const int rows = to.rows / (2 * kBroadRows) * 2 * kBroadRows;
      strip<kBroadRows, kBroadVectors>(to, {0, rows}, operands, update, prefetcher);
      strip<kMicroRows / 2, kBroadVectors>(to, {rows, to.rows}, operands, update, prefetcher);
    }
  }

  template <int Vectors = kPanelVectors, class Update>
  static void strip_of(int vectors, const Matrix<Scalar>& to, const Factors& operands,
                       Update update, Prefetcher& prefetcher) {
    if (vectors == Vectors) {
      const int rows = to.rows / kMicroRows * kMicroRows;
      strip<kMicroRows, Vectors>(to, {0, rows}, operands, update, prefetcher);
      if constexpr (kRowStep<Scalar> < kMicroRows) {
        strip<kRowStep<Scalar>, Vectors>(to, {rows, to.rows}, operands, update, prefetcher);
      }
    } else if constexpr (Vectors > 1) {
      strip_of<Vectors - 1>(vectors, to, operands, update, prefetcher);
    }
  }

  template <int Rows, int Vectors, class Update>
  [[gnu::noinline]] static void strip(const Matrix<Scalar>& to, Range rows, Factors operands,
                                      Update update, Prefetcher& prefetcher) {
    const i64 stride = to.columns;
    Scalar* corner = to.data + rows.begin * stride;
    operands.a += rows.begin * operands.a_row_stride;
    for (int first = rows.begin; first != rows.end; first += Rows, corner += Rows * stride) {
      prefetcher.step();
      multiply<Arithmetic, Rows, Vectors>(
          operands, [=](int row, int vector, Real sum) TILEWISE_INLINE_LAMBDA {
            Scalar* const at = corner + row * stride + vector * kLanes<Scalar>;
            store(at, update(at, first + row, sum));
          });
      operands.a += Rows * operands.a_row_stride;
    }
  }
};

}  // namespace tilewise::cpu::TILEWISE_ISA
