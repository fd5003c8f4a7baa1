// What rounding to 16 bits takes from an output, kept in the state for backward's sum(dO * O).
// On a peaked row, dP nearly cancels that sum, and O's rounding would be most of dQ's error.
#pragma once

#include "core/strided.hpp"

namespace tilewise::core {

// A row of the state is the maximum, the sum, and then perhaps a byte for each column of O,
// padded to whole groups. With each byte's top bit clear, no word of it looks like a NaN.
inline constexpr int kStatisticsWords = 2;
inline constexpr int kGuardGroupColumns = 16;

TILEWISE_INLINE constexpr i64 state_words(Element type, i64 columns) {
  return kStatisticsWords +
         (size_of(type) == 2 ? round_up<i64>(columns, kGuardGroupColumns) / 4 : 0);
}

// Four bits of an FP32 number: the last that is kept, which shows which way it was rounded, and the
// next three. Further ones would hold little but the rounding of the weights.
inline constexpr u32 kGuardMask = 0xf;

TILEWISE_INLINE constexpr int guard_shift(Element type) {
  return type == Element::Float16 ? 10 : 13;
}

// The FP32 bits of an output before rounding, from those after. `Bits` may be a vector, and only
// the low bits of `guard` count. It errs towards `rounded`, so that an output which is one row of V
// stays exactly that.
template <class Bits>
TILEWISE_INLINE constexpr Bits with_guard_bits(Bits rounded, Bits guard, Element type) {
  const int shift = guard_shift(type);
  const Bits steps = ((guard - (rounded >> shift) + 8) & kGuardMask) - 8;
  const Bits whole = rounded + ((steps + (steps >> 31)) << shift);
  if (type == Element::BFloat16) {
    return whole;
  }
  // Only FP16's normal numbers are rounded at a fixed one of FP32's bits.
  constexpr u32 kLeastNormal = 0x38800000;
  constexpr u32 kInfinity = 0x7f800000;
  return (rounded & 0x7fffffff) - kLeastNormal < kInfinity - kLeastNormal ? whole : rounded;
}

}  // namespace tilewise::core
