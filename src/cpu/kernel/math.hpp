#pragma once

#include "cpu/kernel/rows.hpp"

#if TILEWISE_VECTOR_BYTES == 64
#include "cpu/kernel/avx512_exp.hpp"
#endif

namespace tilewise::cpu::TILEWISE_ISA {

template <class Scalar>
struct Format;

// kSeries holds the coefficients of (2^f - 1) / f for |f| <= 1/2. Under kLeastExponent, e^x counts
// as 0: far too small to matter beside a row's greatest weight of 1, yet large enough that products
// with V are not subnormal, which would slow a processor a hundredfold.
template <>
struct Format<float> {
  using Bits = u32;
  static constexpr int kFractionBits = 23;
  static constexpr int kExponentBias = 127;
  static constexpr float kLeastExponent = -72;
  // A minimax fit, within 1.1e-8.
  static constexpr float kSeries[] = {0.693147182F,   0.240226492F,   0.0555035733F,
                                      0.00961823761F, 0.00133907353F, 0.000154035122F};
};

template <>
struct Format<double> {
  using Bits = u64;
  static constexpr int kFractionBits = 52;
  static constexpr int kExponentBias = 1023;
  static constexpr double kLeastExponent = -670;
  // Taylor's: ln(2)^n / n!.
  static constexpr double kSeries[] = {
      0.6931471805599453,    0.24022650695910072,   0.05550410866482158,    0.009618129107628477,
      0.0013333558146428443, 0.0001540353039338161, 1.5252733804059841e-05, 1.321548679014431e-06,
      1.01780860092397e-07,  7.054911620801123e-09, 4.4455382718708116e-10, 2.5678435993488206e-11};
};

// The arithmetic that the hooks of core/variant.hpp are written against.
template <class ScalarType>
struct Math {
  using Scalar = ScalarType;
  using Real = Vector<Scalar>;

  static constexpr Scalar kInfinity = __builtin_inff();

  static Scalar exp(Scalar x) {
    if (x == 0) {  // as for every row without splits or a sink
      return 1;
    }
    if constexpr (std::is_same_v<Scalar, float>) {
      return __builtin_expf(x);
    } else {
      return __builtin_exp(x);
    }
  }

  static Scalar log(Scalar x) {
    if constexpr (std::is_same_v<Scalar, float>) {
      return __builtin_logf(x);
    } else {
      return __builtin_log(x);
    }
  }

  static Scalar load(const core::Strided& tensor, i64 index) {
    return read_element<Scalar>(tensor, index);
  }

  // A NaN in `b` is passed over.
  TILEWISE_INLINE static Real max(Real a, Real b) { return b > a ? b : a; }

  TILEWISE_INLINE static Real abs(Real x) { return bit_cast<Real>(bit_cast<Bits>(x) & ~kSign); }

  // In place, for x <= 0, -inf and NaN.
  template <int Count>
  TILEWISE_INLINE static void exp(Real (&x)[Count]) {
#if TILEWISE_VECTOR_BYTES == 64
    if constexpr (std::is_same_v<Scalar, float>) {
      return avx512_exp(x, Format<float>::kLeastExponent);
    }
#endif
    Split splits[Count];
    split_exp(x, splits);
    TILEWISE_UNROLL
    for (int i = 0; i < Count; ++i) {
      const Real value = splits[i].power * (splits[i].fraction * splits[i].series + 1);
      x[i] = x[i] < Format<Scalar>::kLeastExponent ? Real{} : value;
    }
  }

  TILEWISE_INLINE static Real exp(Real x) {
    Real one[] = {x};
    exp(one);
    return one[0];
  }

  // By way of e^y - 1, which keeps the relative error small near zero, where a soft cap mostly is.
  TILEWISE_INLINE static Real tanh(Real x) {
    Split splits[1];
    split_exp({max(abs(x) * -2, splat(Format<Scalar>::kLeastExponent))}, splits);
    const Split& split = splits[0];
    const Real less_one = split.power * (split.fraction * split.series) + (split.power - 1);
    // Near 1 it is found as 1 less a small number, or its derivative, 1 - tanh^2, would be noisy.
    const auto is_near_one = less_one < Scalar{-0.75};
    const Real power = split.power * (split.fraction * split.series + 1);
    const Real quotient = (is_near_one ? 2 * power : less_one) / (less_one + 2);
    const Real size = is_near_one ? 1 - quotient : abs(quotient);
    return bit_cast<Real>(bit_cast<Bits>(size) | (bit_cast<Bits>(x) & kSign));
  }

 private:
  using Bits = Vector<typename Format<Scalar>::Bits>;
  static constexpr auto kSign = typename Format<Scalar>::Bits{1} << (8 * sizeof(Scalar) - 1);

  // e^x = power * (1 + fraction * series)
  struct Split {
    Real power;
    Real fraction;
    Real series;
  };

  // Several at once, step by step: one alone is a long chain in which each step waits for the last.
  template <int Count>
  TILEWISE_INLINE static void split_exp(const Real (&x)[Count], Split (&splits)[Count]) {
    using F = Format<Scalar>;
    constexpr auto kLog2E = static_cast<Scalar>(1.4426950408889634);
    // Adding this rounds to an integer, and leaves that as a biased exponent in the lowest bits.
    constexpr auto kRounder =
        static_cast<Scalar>((3LL << (F::kFractionBits - 1)) + F::kExponentBias);
    constexpr int kTerms = sizeof(F::kSeries) / sizeof(Scalar);

    TILEWISE_UNROLL
    for (int i = 0; i < Count; ++i) {
      const Real rounded = x[i] * kLog2E + kRounder;
      splits[i] = {bit_cast<Real>(bit_cast<Bits>(rounded) << F::kFractionBits),
                   x[i] * kLog2E - (rounded - kRounder), splat(F::kSeries[kTerms - 1])};
    }
    TILEWISE_UNROLL
    for (int term = kTerms - 2; term >= 0; --term) {
      TILEWISE_UNROLL
      for (Split& split : splits) {
        split.series = split.series * split.fraction + F::kSeries[term];
      }
    }
  }
};

}  // namespace tilewise::cpu::TILEWISE_ISA
