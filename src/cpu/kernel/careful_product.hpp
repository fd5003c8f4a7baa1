// Products over the head dimension that are summed in several chains, as the narrow layout's are.
// For a sequence with few queries standard attention does so too, and the micro-kernel's one long
// chain would have several times its FP32 rounding error.
#pragma once

#include "cpu/kernel/multiply.hpp"
#include "cpu/kernel/prefetcher.hpp"

namespace tilewise::cpu::TILEWISE_ISA {

// The sum of add_step(sum, step) over the steps, in interleaved chains that are folded in halves,
// as in sum_each.
template <class Sum, class AddStep>
TILEWISE_INLINE Sum sum_in_chains(int chains, int steps, const AddStep& add_step) {
  Sum sums[kMaxChains] = {};
  for (int step = 0; step < steps; ++step) {
    sums[step & (chains - 1)] = add_step(sums[step & (chains - 1)], step);
  }
  for (int count = chains / 2; count > 0; count /= 2) {
    for (int chain = 0; chain < count; ++chain) {
      sums[chain] += sums[chain + count];
    }
  }
  return sums[0];
}

// Sums as sum_in_chains does, with one chain in registers at a time.
template <class Arithmetic, int Vectors>
class CarefulProduct {
 public:
  using Scalar = typename Arithmetic::Scalar;
  using Factors = Operands<typename Arithmetic::Word>;

  [[gnu::noinline]] static void assign(const ScoreTile<Scalar>& tile, Factors operands,
                                       Scalar factor, Prefetcher& prefetcher) {
    for (int key = 0; key < tile.keys;
         key += kMicroRows, operands.a += kMicroRows * operands.a_row_stride) {
      prefetcher.step();
      assign_rows(tile.scores + key * kWidth, operands, tile.panel.chains, factor);
    }
  }

 private:
  static constexpr int kWidth = Vectors * kLanes<Scalar>;
  using Sums = Vector<Scalar>[kMicroRows][Vectors];

  template <class Function>
  TILEWISE_INLINE static void for_each_sum(const Function& function) {
    TILEWISE_UNROLL
    for (int at = 0; at < kMicroRows * Vectors; ++at) {
      function(at / Vectors, at % Vectors);
    }
  }

  // Inlined, GCC keeps the caller's integers in vector registers, and the inner loop spills.
  [[gnu::noinline]] static void assign_rows(Scalar* to, const Factors& operands, int chains,
                                            Scalar factor) {
    // In this order, sums that are to be added follow each other.
    static constexpr int kOrder[kMaxChains] = {0, 8, 4, 12, 2, 10, 6, 14,
                                               1, 9, 5, 13, 3, 11, 7, 15};
    Sums waiting[__builtin_ctz(kMaxChains)];  // by level of the tree
    for (int turn = 0;; ++turn) {
      Sums sums;
      sum_chain(operands, kOrder[turn] * chains / kMaxChains, chains, sums);
      int level = 0;
      for (; (turn >> level & 1) != 0; ++level) {
        for_each_sum([&](int row, int vector) TILEWISE_INLINE_LAMBDA {
          sums[row][vector] += waiting[level][row][vector];
        });
      }
      if (turn == chains - 1) {
        return for_each_sum([&](int row, int vector) TILEWISE_INLINE_LAMBDA {
          store(to + row * kWidth + vector * kLanes<Scalar>, sums[row][vector] * factor);
        });
      }
      for_each_sum([&](int row, int vector)
                       TILEWISE_INLINE_LAMBDA { waiting[level][row][vector] = sums[row][vector]; });
    }
  }

  TILEWISE_INLINE static void sum_chain(const Factors& operands, int first, int chains,
                                        Sums& sums) {
    for_each_sum([&](int row, int vector)
                     TILEWISE_INLINE_LAMBDA { sums[row][vector] = Vector<Scalar>{}; });
    for (i64 step = first; step < operands.steps; step += chains) {
      multiply_step<Arithmetic>(sums, operands.a + step, operands.a_row_stride,
                                operands.b + step * kWidth);
    }
  }
};

// A key's score in each lane = factor * the sum over the steps of a[key][step] * b[step][lane].
// A key's words are neighbours, and b's lines are as wide as the panel.
template <class Arithmetic, int Vectors = kPanelVectors, class Scalar>
void assign_careful_product(const ScoreTile<Scalar>& tile,
                            const Operands<typename Arithmetic::Word>& operands, Scalar factor,
                            Prefetcher& prefetcher) {
  if constexpr (std::is_same_v<typename Arithmetic::Word, float> &&
                Vectors > 0) {  // no other has chains
    if (tile.panel.width == Vectors * kLanes<Scalar>) {
      return CarefulProduct<MultiplyAdd<Scalar>, Vectors>::assign(tile, operands, factor,
                                                                  prefetcher);
    }
    assign_careful_product<Arithmetic, Vectors - 1>(tile, operands, factor, prefetcher);
  }
}

}  // namespace tilewise::cpu::TILEWISE_ISA
