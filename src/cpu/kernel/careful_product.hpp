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

// Sums as sum_in_chains does, with two chains in registers at a time.
template <class Arithmetic, int Vectors>
class CarefulProduct {
 public:
  using Scalar = typename Arithmetic::Scalar;
  using Factors = Operands<typename Arithmetic::Word>;

  [[gnu::noinline]] static void assign(const ScoreTile<Scalar>& tile, Factors operands,
                                       Scalar factor, Prefetcher& prefetcher) {
    for (int key = 0; key < tile.keys; key += kRows, operands.a += kRows * operands.a_row_stride) {
      if (key % kMicroRows == 0) {
        prefetcher.step();
      }
      assign_rows(tile.scores + key * kWidth, operands, tile.panel.chains, factor);
    }
  }

 private:
  static constexpr int kRows = kMicroRows / 2;
  static constexpr int kWidth = Vectors * kLanes<Scalar>;
  using Sums = Vector<Scalar>[kRows][Vectors];

  template <class Function>
  TILEWISE_INLINE static void for_each_sum(const Function& function) {
    TILEWISE_UNROLL
    for (int at = 0; at < kRows * Vectors; ++at) {
      function(at / Vectors, at % Vectors);
    }
  }

  TILEWISE_INLINE static void assign_rows(Scalar* to, const Factors& operands, int chains,
                                          Scalar factor) {
    // In this order, sums that are to be added follow each other.
    static constexpr int kFirstChains[kMaxChains / 2] = {0, 4, 2, 6, 1, 5, 3, 7};
    Sums waiting[__builtin_ctz(kMaxChains)];  // by level of the tree
    for (int pair = 0; pair < chains / 2; ++pair) {
      Sums sums;
      sum_two_chains(operands, kFirstChains[pair] * chains / kMaxChains, chains, sums);
      int level = 0;
      for (; (pair >> level & 1) != 0; ++level) {
        for_each_sum([&](int row, int vector) TILEWISE_INLINE_LAMBDA {
          sums[row][vector] += waiting[level][row][vector];
        });
      }
      for_each_sum([&](int row, int vector)
                       TILEWISE_INLINE_LAMBDA { waiting[level][row][vector] = sums[row][vector]; });
    }
    const Sums& total = waiting[__builtin_ctz(chains) - 1];
    for_each_sum([&](int row, int vector) TILEWISE_INLINE_LAMBDA {
      store(to + row * kWidth + vector * kLanes<Scalar>, total[row][vector] * factor);
    });
  }

  TILEWISE_INLINE static void sum_two_chains(const Factors& operands, int first, int chains,
                                             Sums& sums) {
    Sums second;
    for_each_sum([&](int row, int vector) TILEWISE_INLINE_LAMBDA {
      sums[row][vector] = second[row][vector] = Vector<Scalar>{};
    });
    const auto* a = operands.a + first;
    const auto* b = operands.b + first * kWidth;
    const int half = chains / 2;
    int left = operands.steps - first;
    for (; left > half; left -= chains, a += chains, b += chains * kWidth) {
      multiply_step<Arithmetic>(sums, a, operands.a_row_stride, b);
      multiply_step<Arithmetic>(second, a + half, operands.a_row_stride, b + half * kWidth);
    }
    if (left > 0) {
      multiply_step<Arithmetic>(sums, a, operands.a_row_stride, b);
    }
    for_each_sum([&](int row, int vector)
                     TILEWISE_INLINE_LAMBDA { sums[row][vector] += second[row][vector]; });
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
