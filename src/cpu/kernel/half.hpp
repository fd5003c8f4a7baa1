// Conversions between vectors of FP32 and of the 16-bit types, rounding to nearest even.
#pragma once

#if TILEWISE_VECTOR_BYTES > 16
#include <immintrin.h>
#elif defined(TILEWISE_NEON)
#include <arm_neon.h>
#endif

#include "cpu/kernel/vector.hpp"

namespace tilewise::cpu::TILEWISE_ISA {

using Floats = Vector<float>;
using Words = Vector<u32>;
using Halves = Vector<u16, kLanes<float>>;
using Bytes = Vector<signed char, kLanes<float>>;

#if TILEWISE_VECTOR_BYTES == 64

// The masked forms, because GCC 12 warns of the undefined values inside the plain ones.
inline constexpr __mmask16 kAllLanes = 0xffff;

TILEWISE_INLINE Words extend(Halves bits) {
  return bit_cast<Words>(_mm512_maskz_cvtepu16_epi32(kAllLanes, bit_cast<__m256i>(bits)));
}

TILEWISE_INLINE Floats from_float16(Halves bits) {
  return _mm512_maskz_cvtph_ps(kAllLanes, bit_cast<__m256i>(bits));
}

TILEWISE_INLINE Halves to_float16(Floats values) {
  return bit_cast<Halves>(_mm512_maskz_cvtps_ph(kAllLanes, values, _MM_FROUND_TO_NEAREST_INT));
}

#elif TILEWISE_VECTOR_BYTES == 32

TILEWISE_INLINE Words extend(Halves bits) {
  return bit_cast<Words>(_mm256_cvtepu16_epi32(bit_cast<__m128i>(bits)));
}

TILEWISE_INLINE Floats from_float16(Halves bits) {
  return _mm256_cvtph_ps(bit_cast<__m128i>(bits));
}

TILEWISE_INLINE Halves to_float16(Floats values) {
  return bit_cast<Halves>(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

#elif defined(TILEWISE_NEON)

TILEWISE_INLINE Words extend(Halves bits) {
  return bit_cast<Words>(vmovl_u16(bit_cast<uint16x4_t>(bits)));
}

TILEWISE_INLINE Floats from_float16(Halves bits) {
  return bit_cast<Floats>(vcvt_f32_f16(bit_cast<float16x4_t>(bits)));
}

TILEWISE_INLINE Halves to_float16(Floats values) {
  return bit_cast<Halves>(vcvt_f16_f32(bit_cast<float32x4_t>(values)));
}

#else

TILEWISE_INLINE Words extend(Halves bits) { return __builtin_convertvector(bits, Words); }

inline constexpr u32 kRebias = (127 - 15) << 23;
// In [0.5, 1), FP32 has the spacing of FP16's subnormals, so adding a half converts those.
inline constexpr u32 kOneHalf = 0x3f000000;

TILEWISE_INLINE Floats from_float16(Halves bits) {
  const Words size = extend(bits) & 0x7fff;
  const Words normal = (size << 13) + kRebias;
  const auto subnormal = bit_cast<Words>(bit_cast<Floats>(size + kOneHalf) - 0.5F);
  const Words finite = size < 0x400 ? subnormal : normal;
  const Words magnitude = size < 0x7c00 ? finite : normal + kRebias;
  return bit_cast<Floats>(magnitude | (extend(bits) & 0x8000) << 16);
}

TILEWISE_INLINE Halves to_float16(Floats values) {
  const Words size = bit_cast<Words>(values) & 0x7fffffff;
  const auto absolute = bit_cast<Floats>(size);
  const Words normal = (size - kRebias + 0xfff + (size >> 13 & 1)) >> 13;
  const Words subnormal = bit_cast<Words>(absolute + 0.5F) - kOneHalf;
  const Words finite = absolute < 0x1p-14F ? subnormal : normal;
  const Words beyond = size > 0x7f800000 ? splat(0x7e00U) : splat(0x7c00U);
  const Words magnitude = absolute < 0x1p16F ? finite : beyond;
  return __builtin_convertvector(magnitude | (bit_cast<Words>(values) >> 16 & 0x8000), Halves);
}

#endif

TILEWISE_INLINE Halves extend_signed(Bytes bytes) {
#if TILEWISE_VECTOR_BYTES == 64
  return bit_cast<Halves>(_mm256_cvtepi8_epi16(bit_cast<__m128i>(bytes)));
#elif TILEWISE_VECTOR_BYTES == 32
  return bit_cast<Halves>(_mm_cvtepi8_epi16(__m128i{bit_cast<i64>(bytes), 0}));
#else
  return __builtin_convertvector(bytes, Halves);
#endif
}

TILEWISE_INLINE Floats from_bfloat16(Halves bits) { return bit_cast<Floats>(extend(bits) << 16); }

TILEWISE_INLINE Halves to_bfloat16(Floats values) {
  const auto bits = bit_cast<Words>(values);
  const Words rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return __builtin_convertvector((bits & 0x7fffffff) > 0x7f800000 ? splat(0x7fc0U) : rounded,
                                 Halves);
}

}  // namespace tilewise::cpu::TILEWISE_ISA
