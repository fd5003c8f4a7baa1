// The functions of Real in a user's hooks on the CPU. Those that scores most often pass through are
// written out in FP32, so that loops over them become vector code.
#pragma once

#include "core/user_hooks.hpp"

namespace tilewise::user {
namespace detail {

TILEWISE_INLINE float multiply_add(float a, float b, float c) {
#ifdef __FP_FAST_FMAF
  return __builtin_fmaf(a, b, c);
#else
  return a * b + c;
#endif
}

TILEWISE_INLINE float power_of_two(int exponent) {
  return __builtin_bit_cast(float, static_cast<core::u32>(exponent + 127) << 23);
}

// e^x = 2^whole * (1 + rest)
struct Split {
  int whole;
  float rest;

  // For |x| <= 104, or NaN.
  TILEWISE_INLINE static Split of(float x) {
    constexpr float kRounder = 0x1.8p23F;  // adding it leaves an integer in the lowest bits
    const float rounded = multiply_add(x, 1.44269504F, kRounder);
    const float whole = rounded - kRounder;
    // ln 2 in two parts, of which the first multiplies exactly.
    const float small = multiply_add(whole, 2.12194440e-4F, multiply_add(whole, -0.693359375F, x));
    float series = 1.0F / 5040;
    series = multiply_add(series, small, 1.0F / 720);
    series = multiply_add(series, small, 1.0F / 120);
    series = multiply_add(series, small, 1.0F / 24);
    series = multiply_add(series, small, 1.0F / 6);
    series = multiply_add(series, small, 0.5F);
    return {__builtin_bit_cast(int, rounded) - __builtin_bit_cast(int, kRounder),
            multiply_add(series * small, small, small)};
  }
};

}  // namespace detail

TILEWISE_INLINE float exp(float x) {
  const auto split = detail::Split::of(min(max(x, -104.0F), 104.0F));
  const int half = split.whole >> 1;  // 2^whole itself may be out of range
  return (1 + split.rest) * detail::power_of_two(half) * detail::power_of_two(split.whole - half);
}

TILEWISE_INLINE float tanh(float x) {
  const auto split = detail::Split::of(max(-2 * __builtin_fabsf(x), -40.0F));
  const float power = detail::power_of_two(split.whole);
  const float less_one = detail::multiply_add(power, split.rest, power - 1);
  // Near 1 it is found as 1 less a small number, or its derivative would be noisy.
  const bool is_near_one = less_one < -0.75F;
  const float quotient =
      (is_near_one ? 2 * detail::multiply_add(power, split.rest, power) : less_one) /
      (less_one + 2);
  return __builtin_copysignf(is_near_one ? 1 - quotient : quotient, x);
}

TILEWISE_INLINE double exp(double x) { return __builtin_exp(x); }
TILEWISE_INLINE double tanh(double x) { return __builtin_tanh(x); }
TILEWISE_INLINE float abs(float x) { return __builtin_fabsf(x); }
TILEWISE_INLINE double abs(double x) { return __builtin_fabs(x); }
TILEWISE_INLINE float divide(float a, float b) { return a / b; }
TILEWISE_INLINE double divide(double a, double b) { return a / b; }
TILEWISE_INLINE float pow(float a, float b) { return __builtin_powf(a, b); }
TILEWISE_INLINE double pow(double a, double b) { return __builtin_pow(a, b); }
TILEWISE_INLINE float fmod(float a, float b) { return __builtin_fmodf(a, b); }
TILEWISE_INLINE double fmod(double a, double b) { return __builtin_fmod(a, b); }

#define TILEWISE_FROM_LIBM(name)                                         \
  TILEWISE_INLINE float name(float x) { return __builtin_##name##f(x); } \
  TILEWISE_INLINE double name(double x) { return __builtin_##name(x); }
TILEWISE_LIBM_FUNCTIONS(TILEWISE_FROM_LIBM)
#undef TILEWISE_FROM_LIBM

}  // namespace tilewise::user
