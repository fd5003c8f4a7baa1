#pragma once

#include "core/base.hpp"

namespace tilewise::core {

// A count that kernels divide by. A GPU takes some twenty instructions for a division, so the host
// works out a reciprocal. It is exact for dividends from 0 to 2^31 - 1.
class Divisor {
 public:
  TILEWISE_INLINE constexpr Divisor(int value) : value_(value) {
    while ((i64{1} << (shift_ - 31)) < value) {
      ++shift_;
    }
    reciprocal_ = static_cast<u32>(ceil_div<u64>(u64{1} << shift_, greater(value, 1)));
  }

  TILEWISE_INLINE constexpr operator int() const { return value_; }

  friend TILEWISE_INLINE constexpr u32 operator/(u32 dividend, const Divisor& divisor) {
    return static_cast<u32>(u64{dividend} * divisor.reciprocal_ >> divisor.shift_);
  }
  friend TILEWISE_INLINE constexpr int operator/(int dividend, const Divisor& divisor) {
    return static_cast<int>(static_cast<u32>(dividend) / divisor);
  }
  friend TILEWISE_INLINE constexpr u32 operator%(u32 dividend, const Divisor& divisor) {
    return dividend - dividend / divisor * divisor.value_;
  }
  friend TILEWISE_INLINE constexpr int operator%(int dividend, const Divisor& divisor) {
    return dividend - dividend / divisor * divisor.value_;
  }

 private:
  int value_;
  u32 reciprocal_ = 0;
  int shift_ = 31;
};

}  // namespace tilewise::core
