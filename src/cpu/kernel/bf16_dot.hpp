// The one instruction that sets avx512_bf16 apart. Tests put an emulation in this file's place.
#pragma once

#include <immintrin.h>

#include "cpu/kernel/vector.hpp"

namespace tilewise::cpu::TILEWISE_ISA {

// Each word holds two BF16 numbers. Adds both products to the lane's sum.
TILEWISE_INLINE Vector<float> dot_bf16_pairs(Vector<float> sum, Vector<u32> a, Vector<u32> b) {
  return _mm512_dpbf16_ps(sum, bit_cast<__m512bh>(a), bit_cast<__m512bh>(b));
}

}  // namespace tilewise::cpu::TILEWISE_ISA
