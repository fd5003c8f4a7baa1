// Conversions to and from FP8 (E4M3). They saturate at 448, and keep NaN.
#pragma once

#include "cuda/ptx/arithmetic.cuh"

namespace tilewise::ptx {

inline constexpr float kLargestFloat8 = 448;
inline constexpr bool kConvertsFloat8 = kArchitecture >= 89;

template <bool kZeroesNegatives = false>
TILEWISE_INLINE u16 pack_float8(float low, float high) {
  u16 pair;
  if constexpr (kZeroesNegatives) {
    asm("cvt.rn.satfinite.relu.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

template <bool kZeroesNegatives = false>
TILEWISE_INLINE u32 pack_float8(float first, float second, float third, float fourth) {
  u32 four;
  asm("mov.b32 %0, {%1, %2};"
      : "=r"(four)
      : "h"(pack_float8<kZeroesNegatives>(first, second)),
        "h"(pack_float8<kZeroesNegatives>(third, fourth)));
  return four;
}

TILEWISE_INLINE u8 round_to_float8(float value) {
  if constexpr (kConvertsFloat8) {
    return static_cast<u8>(pack_float8(value, value));
  } else {
    const float size = fminf(fabsf(value), kLargestFloat8);
    const u32 bits = __float_as_uint(size);
    const u32 normal = ((bits + 0x7ffff + (bits >> 20) % 2) >> 20) - ((127 - 7) << 3);
    const u32 code = size >= 0x1p-6F ? normal : static_cast<u32>(rintf(size * 0x1p9F));
    return static_cast<u8>(value != value ? 0x7f : code | (__float_as_uint(value) >> 31 << 7));
  }
}

// Two FP8 numbers as two of a 16-bit type, which is exact.
template <Element kType>
TILEWISE_INLINE u32 widen_float8_pair(u16 pair) {
  u32 halves;
  if constexpr (kConvertsFloat8) {
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
  } else {
    // In FP16's places, the bits spell a number 256 times too small. Only NaN's overflow by one.
    constexpr u32 kTwice256 = 0x5c005c00;
    const u32 spread = __byte_perm(pair, 0, 0x1404);
    const u32 size = (spread & 0x7f007f00) >> 1;
    const u32 small = (spread & 0x80008000) | size | ((size + 0x00800080) & 0x40004000);
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(halves) : "r"(small), "r"(kTwice256));
  }
  if constexpr (kType == Element::Float16) {
    return halves;
  } else {
    const float low = widen_float16(static_cast<u16>(halves));
    const float high = widen_float16(static_cast<u16>(halves >> 16));
    return __byte_perm(__float_as_uint(low), __float_as_uint(high), 0x7632);
  }
}

}  // namespace tilewise::ptx
