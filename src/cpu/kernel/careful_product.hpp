// Products over the head dimension for a sequence with few queries. There standard attention sums
// each dot product in many short chains, and the micro-kernel's one long chain would have several
// times its FP32 rounding error.
#pragma once

#include "cpu/kernel/multiply.hpp"

namespace tilewise::cpu::TILEWISE_ISA {

// The sum of add_step(sum, step) over the steps, in interleaved chains that are added pairwise.
template <class Sum, class AddStep>
TILEWISE_INLINE Sum sum_in_chains(int steps, const AddStep& add_step) {
  constexpr int kChains = 16;
  Sum chains[kChains] = {};
  for (int first = 0; first < steps; first += kChains) {
    TILEWISE_UNROLL
    for (int chain = 0; chain < kChains; ++chain) {
      if (first + chain < steps) {
        chains[chain] = add_step(chains[chain], first + chain);
      }
    }
  }
  for (int count = kChains / 2; count > 0; count /= 2) {
    for (int chain = 0; chain < count; ++chain) {
      chains[chain] += chains[chain + count];
    }
  }
  return chains[0];
}

// to[row * width + lane] = factor * the sum over the steps of a[row][step] * b[step][lane]
template <class Arithmetic, class Scalar>
[[gnu::noinline]] void assign_careful_product(Scalar* to, int rows, int width,
                                              const Operands<typename Arithmetic::Word>& operands,
                                              Scalar factor) {
  using Word = typename Arithmetic::Word;
  for (int row = 0; row < rows; ++row) {
    const Word* const a = operands.a + row * operands.a_row_stride;
    for (int lane = 0; lane < width; lane += kLanes<Scalar>) {
      const auto add_step = [&](Vector<Scalar> sum, int step) TILEWISE_INLINE_LAMBDA {
        return Arithmetic::step(sum, splat(load_as<Word>(a + step * operands.a_step)),
                                load(operands.b + step * operands.b_step + lane));
      };
      store(to + row * width + lane,
            sum_in_chains<Vector<Scalar>>(operands.steps, add_step) * factor);
    }
  }
}

}  // namespace tilewise::cpu::TILEWISE_ISA
