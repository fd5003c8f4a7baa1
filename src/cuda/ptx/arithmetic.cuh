// Special functions and conversions.
#pragma once

#include "core/strided.hpp"
#include "cuda/ptx/warp.cuh"

namespace tilewise::ptx {

using core::Element;

TILEWISE_INLINE float negative_infinity() { return __uint_as_float(0xff800000U); }

TILEWISE_INLINE float exp2_approx(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

TILEWISE_INLINE float tanh_approx(float x) {
  float result;
  asm("tanh.approx.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// Rounds two numbers to a 16-bit type; `low` takes the lower address.
template <Element kType, bool kZeroesNegatives = false>
TILEWISE_INLINE u32 pack(float low, float high) {
  u32 pair;
  if constexpr (kType == Element::Float16 && kZeroesNegatives) {
    asm("cvt.rn.relu.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else if constexpr (kType == Element::Float16) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else if constexpr (kZeroesNegatives) {
    asm("cvt.rn.relu.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

TILEWISE_INLINE float widen_float16(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

}  // namespace tilewise::ptx
