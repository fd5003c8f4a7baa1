// Each codec converts a vector of floats from or to the form in which a tensor stores it.
#pragma once

#include "cpu/kernel/half.hpp"
#include "cpu/kernel/rows.hpp"

namespace tilewise::cpu::TILEWISE_ISA {

struct Float16 {
  using Stored = u16;
  TILEWISE_INLINE static Floats widen(Address from) { return from_float16(load_as<Halves>(from)); }
  TILEWISE_INLINE static void narrow(Floats values, void* to) { store(to, to_float16(values)); }
};

struct BFloat16 {
  using Stored = u16;
  TILEWISE_INLINE static Floats widen(Address from) { return from_bfloat16(load_as<Halves>(from)); }
  TILEWISE_INLINE static void narrow(Floats values, void* to) { store(to, to_bfloat16(values)); }
};

struct Float32 {
  using Stored = float;
  TILEWISE_INLINE static Floats widen(Address from) { return load_as<Floats>(from); }
  TILEWISE_INLINE static void narrow(Floats values, void* to) { store(to, values); }
};

struct Float8E4M3 {
  using Stored = u8;
  // Moved into an FP16's place, the bits mean 256 times less. The sign's copy in the exponent's top
  // bit is cleared by a sum that only NaN's bits carry into.
  TILEWISE_INLINE static Floats widen(Address from) {
    const Halves bits = extend_signed(load_as<Bytes>(from)) << 7;
    return from_float16(bits ^ ((bits + 0x80) & 0x4000)) * 256;
  }

  // Rounds to nearest even, saturates at 448, and keeps NaN.
  TILEWISE_INLINE static void narrow(Floats values, void* to) {
    constexpr u32 kBiasDifference = (127 - 7) << 23;
    // From here up, FP32 has the spacing of FP8's subnormals, so adding it converts those.
    constexpr float kAligner = 0x1p14F;
    const Words size = bit_cast<Words>(values) & 0x7fffffff;
    const auto absolute = bit_cast<Floats>(size);
    const Words normal = (size - kBiasDifference + 0x7ffff + (size >> 20 & 1)) >> 20;
    const Words subnormal = bit_cast<Words>(absolute + kAligner) - bit_cast<u32>(kAligner);
    const Words finite = absolute < 0x1p-6F ? subnormal : normal;
    const Words beyond = size > 0x7f800000 ? splat(0x7fU) : splat(0x7eU);
    const Words magnitude = absolute < 448 ? finite : beyond;
    const Words bits = magnitude | (bit_cast<Words>(values) >> 24 & 0x80);
    store(to, __builtin_convertvector(__builtin_convertvector(bits, Halves), Bytes));
  }
};

struct Bool {
  using Stored = u8;
  TILEWISE_INLINE static Floats widen(Address from) {
    const auto halves = __builtin_convertvector(load_as<Vector<u8, kColumnStep>>(from), Halves);
    return __builtin_convertvector(bit_cast<Vector<int>>(extend(halves)), Floats);
  }
};

struct Float64 {
  using Stored = double;
  // A finite bias stays finite: one that is very negative everywhere must not hide the row.
  TILEWISE_INLINE static Floats widen(Address from) {
    constexpr double kLargest = __FLT_MAX__;
    Floats values{};
    for (int lane = 0; lane < kColumnStep; ++lane) {
      const auto value = load_as<double>(from + lane * sizeof(double));
      values[lane] = static_cast<float>(
          __builtin_isfinite(value) != 0 ? clamped(value, -kLargest, kLargest) : value);
    }
    return values;
  }
};

}  // namespace tilewise::cpu::TILEWISE_ISA
