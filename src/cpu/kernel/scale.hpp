#pragma once

#include "cpu/kernel/panel.hpp"

namespace tilewise::cpu::TILEWISE_ISA {

// The scale in two factors. The first is a power of two, so it changes no digit of Q, and it keeps
// a product from overflowing unless the score itself does.
template <class Scalar>
struct SplitScale {
  explicit SplitScale(core::Constant scale) : after_product(scale.as<Scalar>()) {
    int exponent = 0;
    const double fraction = __builtin_frexp(after_product, &exponent);
    if (exponent <= 0) {
      on_queries = fraction == 0 ? 0 : static_cast<Scalar>(__builtin_ldexp(0.5, exponent));
      after_product = static_cast<Scalar>(2 * fraction);
    }
  }

  Scalar on_queries = 1;
  Scalar after_product;
};

}  // namespace tilewise::cpu::TILEWISE_ISA
