// An online softmax whose reference need not be a row's maximum. Most tiles then need no exchange
// between lanes and no rescaling, which would be on a Hopper warp's critical path.
//
// The largest weight is no longer exactly 1, and is rounded like the others. So the reference is
// raised when a key above it outweighs half of the earlier tiles together. That rule asks only the
// row's own scores: its bits do not depend on its neighbours.
#pragma once

#include "cuda/tile/softmax.cuh"

namespace tilewise::tile {

class LazySoftmax {
 public:
  // Prepares a tile for `exponentiate`. If some row of the warp may need a new reference, it calls
  // shrink(factors), by which whatever was accumulated before must be multiplied.
  template <int kKeys, class Shrink>
  TILEWISE_INLINE void measure(Accumulator<kKeys>& scores, float scale, const Shrink& shrink) {
    offsets_[0] = reference_[0] * kLog2E;
    offsets_[1] = reference_[1] * kLog2E;
    if (__builtin_expect(are_positive_, true)) {
      own_max_[0] = own_max_above(own_max_[0], scores, 0);
      own_max_[1] = own_max_above(own_max_[1], scores, 1);
    } else {
      own_max_[0] = fmaxf(own_max_[0], own_max(scores, 0));
      own_max_[1] = fmaxf(own_max_[1], own_max(scores, 1));
    }
    const bool is_calm = own_max_[0] * scale <= ceiling_[0] && own_max_[1] * scale <= ceiling_[1];
    if (__builtin_expect(!ptx::any_lane(!is_calm), true)) {
      return;
    }
    float factors[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      own_max_[half] = ptx::quad_max(own_max_[half]);
      const float max = own_max_[half] * scale;
      const float bound = reference_[half] + slack(half);
      const float raised = max > bound ? max : reference_[half];
      factors[half] = ptx::exp2_approx((reference_[half] - raised) * kLog2E);
      sum_[half] *= factors[half];
      reference_[half] = raised;
      set_ceiling(half, max > bound ? max : bound);
    }
    are_positive_ = !ptx::any_lane(!(own_max_[0] > 0 && own_max_[1] > 0));
    find_offsets<1>(&scores, {scale, scale}, &reference_, &offsets_);
    shrink(factors);
  }

  // Turns registers [kFirst, kEnd) into exp(score * scale - reference).
  template <int kFirst, int kEnd, int kKeys>
  TILEWISE_INLINE void exponentiate(Accumulator<kKeys>& scores, float scale) {
#pragma unroll
    for (int index = kFirst; index < kEnd; ++index) {
      float& score = scores.values[index];
      score = ptx::exp2_approx(fmaf(score, scale * kLog2E, -offsets_[index / 2 % 2]));
      sum_[index / 2 % 2] += score;
    }
  }

  // Changes no result. It spares the next tile the slow path, after one that raised all rows.
  TILEWISE_INLINE void lift_ceilings() {
    set_ceiling(0, reference_[0] + slack(0));
    set_ceiling(1, reference_[1] + slack(1));
  }

  // Sums are never negative. But ptxas cannot know, so it finishes every exp2 before this branch,
  // where it would otherwise put them off until after the product that they are meant to overlap.
  // A trap would do as well, but can make ptxas ignore setmaxnreg.
  TILEWISE_INLINE void finish_exponentials() const {
    while (__builtin_expect(ptx::any_lane(fminf(sum_[0], sum_[1]) < 0), false)) {
      __nanosleep(0);
    }
  }

  [[nodiscard]] TILEWISE_INLINE RowStatistics statistics(int half) const {
    return {reference_[half], ptx::quad_sum(sum_[half])};
  }

  [[nodiscard]] TILEWISE_INLINE float greatest(int half, float scale) const {
    return ptx::quad_max(own_max_[half]) * scale;
  }

 private:
  // A NaN, so that not even a hidden score is under it.
  static constexpr float kNever = __builtin_bit_cast(float, 0x7fffffff);

  // About log(sum / 2), read from the sum's bits so that it never falls as the sum grows. Its
  // upper bound keeps weights at 64 or less.
  [[nodiscard]] TILEWISE_INLINE float slack(int half) const {
    constexpr float kLn2 = 0.6931472F;
    const auto bits = static_cast<float>(__float_as_int(ptx::quad_sum(sum_[half])));
    const float log2 = fminf(fmaxf(fmaf(bits, 0x1p-23F, -128), 0), 6);
    return is_huge(reference_[half]) ? 0 : log2 * kLn2;
  }

  // A huge reference is subtracted exactly, which only the slow path does.
  TILEWISE_INLINE void set_ceiling(int half, float bound) {
    ceiling_[half] = is_huge(reference_[half]) ? kNever : bound;
  }

  float reference_[2] = {RowStatistics::kLowest, RowStatistics::kLowest};
  float sum_[2] = {0, 0};  // of this thread's columns
  // Unscaled: of this thread's columns, and of the others' as they were at the last exchange.
  float own_max_[2] = {ptx::negative_infinity(), ptx::negative_infinity()};
  bool are_positive_ = false;  // those of the whole warp
  // No scaled score up to this raises the reference. It may be lower than need be.
  float ceiling_[2] = {kNever, kNever};
  float offsets_[2];
};

}  // namespace tilewise::tile
