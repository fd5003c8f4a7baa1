// Found before src/cpu/kernel/bf16_dot.hpp: VDPBF16PS by its definition. It is two fused
// multiply-adds, the upper halves first, with subnormal inputs and results taken as zero.
#pragma once

#include "cpu/kernel/vector.hpp"

#ifndef __FMA__
#error "The emulation is exact only with fused multiply-adds"
#endif

namespace tilewise::cpu::TILEWISE_ISA {

TILEWISE_INLINE Vector<float> flushed(Vector<u32> bits) {
  return bit_cast<Vector<float>>((bits & 0x7f800000) == 0 ? bits & 0x80000000 : bits);
}

// Not inlined, which would only make the unrolled micro-kernels slow to compile.
[[gnu::noinline]] inline Vector<float> dot_bf16_pairs(Vector<float> sum, Vector<u32> a,
                                                      Vector<u32> b) {
  sum = flushed(a & 0xffff0000) * flushed(b & 0xffff0000) + flushed(bit_cast<Vector<u32>>(sum));
  sum = flushed(a << 16) * flushed(b << 16) + flushed(bit_cast<Vector<u32>>(sum));
  return flushed(bit_cast<Vector<u32>>(sum));
}

}  // namespace tilewise::cpu::TILEWISE_ISA
