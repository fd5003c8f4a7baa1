// The online softmax for weights of FP8, whose range is too small to hold them all against a row's
// maximum. Each tile's are taken against that tile's own maximum, and its product is then weighted.
#pragma once

#include "cuda/tile/softmax.cuh"

namespace tilewise::tile {

class Float8Softmax {
 public:
  // What turns one tile's scores into weights, and what its product is then worth.
  struct Terms {
    float offsets[2];
    float worth[2];
  };

  // `scale` is positive, and `max` the scaled maximum of each row of the tile. Calls
  // shrink(factors) if what was accumulated before must shrink.
  template <int kKeys, class Shrink>
  TILEWISE_INLINE Terms measure(Accumulator<kKeys>& scores, const float (&scale)[2],
                                const float (&max)[2], const Shrink& shrink) {
    Terms terms;
    float finite_max[2];
    bool outgrows[2];
    bool is_rare = false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      finite_max[half] = max[half] == ptx::negative_infinity() ? 0 : max[half];
      terms.offsets[half] = finite_max[half] * kLog2E;
      outgrows[half] = max[half] - reference_[half] > kSlack;
      is_rare |= outgrows[half] | is_huge(finite_max[half]);
    }
    // Each branch costs the warp some 50 cycles, so one stands for both cases.
    if (__builtin_expect(ptx::any_lane(is_rare), false)) {
      find_offsets<1>(&scores, scale, &finite_max, &terms.offsets);
      float factors[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float raised = outgrows[half] ? max[half] : reference_[half];
        factors[half] = ptx::exp2_approx((reference_[half] - raised) * kLog2E);
        reference_[half] = raised;
        sum_[half] *= factors[half];
      }
      shrink(factors);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      terms.offsets[half] -= kLog2Top;
      terms.worth[half] = ptx::exp2_approx(fmaf(max[half] - reference_[half], kLog2E, -kLog2Top));
    }
    return terms;
  }

  template <int kKeys>
  TILEWISE_INLINE void exponentiate(Accumulator<kKeys>& scores, const float (&scale)[2],
                                    const Terms& terms) {
    float sums[2] = {};
    scores.for_each([&](float& score, int half, int element) {
      score = ptx::exp2_approx(fmaf(score, scale[half] * kLog2E, -terms.offsets[half]));
      sums[half] = element == 0 ? score : sums[half] + score;
    });
    sum_[0] = fmaf(sums[0], terms.worth[0], sum_[0]);
    sum_[1] = fmaf(sums[1], terms.worth[1], sum_[1]);
  }

  // Sums are never negative, so this changes nothing. But ptxas cannot know, and adds them up
  // before the word is used, where it would otherwise put that off and spill the terms.
  TILEWISE_INLINE void finish_sums_before(u32& word) const {
    word |= (__float_as_uint(sum_[0]) | __float_as_uint(sum_[1])) & 0x80000000U;
  }

  [[nodiscard]] TILEWISE_INLINE RowStatistics statistics(int half) const {
    return {reference_[half], ptx::quad_sum(sum_[half])};
  }

 private:
  static constexpr float kLog2Top = 8;  // a tile's largest weight is 256, which FP8 holds exactly
  static constexpr float kSlack = 6;    // by which a score may pass the reference

  float reference_[2] = {RowStatistics::kLowest, RowStatistics::kLowest};
  float sum_[2] = {0, 0};
};

// A product's left operand, in FP8, with its columns in the accumulator's order.
template <int kTileColumns>
struct Float8Weights {
  static constexpr int kColumns = kTileColumns;

  u32 words[kColumns / 8];

  template <bool kZeroesNegatives>
  TILEWISE_INLINE void round_from(const Accumulator<kColumns>& source) {
#pragma unroll
    for (int word = 0; word < kColumns / 8; ++word) {
      const float* first = &source.values[word / 2 * 8 + word % 2 * 2];
      words[word] = ptx::pack_float8<kZeroesNegatives>(first[0], first[1], first[4], first[5]);
      ptx::pin(words[word]);
    }
  }

  [[nodiscard]] TILEWISE_INLINE const u32* column_step(int step) const { return &words[4 * step]; }
};

}  // namespace tilewise::tile
