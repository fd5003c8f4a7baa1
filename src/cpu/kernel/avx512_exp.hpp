// AVX-512 has instructions for both halves of an exponential's range reduction.
#pragma once

#include "cpu/kernel/half.hpp"

namespace tilewise::cpu::TILEWISE_ISA {

// In place: e^x, or 0 where x is under `least`.
template <int Count>
TILEWISE_INLINE void avx512_exp(Floats (&x)[Count], float least) {
  constexpr float kLog2E = 1.44269504F;
  // A minimax fit of 2^f for 0 <= f < 1, within 9e-8 and exact at 0.
  constexpr float kSeries[] = {
      1, 0.693151295F, 0.240164593F, 0.0557995141F, 0.00901748054F, 0.00186695252F};
  constexpr int kDegree = sizeof(kSeries) / sizeof(float) - 1;

  TILEWISE_UNROLL
  for (Floats& value : x) {
    const __mmask16 kept = _mm512_cmp_ps_mask(value, splat(least), _CMP_NLT_UQ);
    const Floats exponent = value * kLog2E;
    const Floats fraction = _mm512_maskz_reduce_ps(kAllLanes, exponent, _MM_FROUND_FLOOR);
    Floats series = splat(kSeries[kDegree]);
    TILEWISE_UNROLL
    for (int term = kDegree - 1; term >= 0; --term) {
      series = series * fraction + kSeries[term];
    }
    value = _mm512_maskz_scalef_ps(kept, series, exponent);  // which rounds the exponent down
  }
}

}  // namespace tilewise::cpu::TILEWISE_ISA
