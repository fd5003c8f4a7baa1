// Masking and the online softmax, on a tile of scores in registers.
#pragma once

#include "cuda/tile/variant.cuh"

namespace tilewise::tile {

inline constexpr float kLog2E = 1.4426950408889634F;

// Hides the keys outside each row's range. A bit mask turns into predicates seven at a time,
// which is cheaper than comparing every column with two bounds.
template <int kKeys>
TILEWISE_INLINE void hide_outside(Accumulator<kKeys>& scores, const core::Range (&visible)[2],
                                  int first_key) {
  constexpr int kWords = core::ceil_div(Accumulator<kKeys>::kPerRow, 32);
  const auto low_bits = [](int count) { return __funnelshift_lc(~0U, 0, max(count, 0)); };
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int begin = elements_before(ptx::lane(), visible[half].begin - first_key, kKeys);
    const int end = elements_before(ptx::lane(), visible[half].end - first_key, kKeys);
    u32 shown[kWords];
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      shown[word] = low_bits(end - 32 * word) & ~low_bits(begin - 32 * word);
    }
#pragma unroll
    for (int element = 0; element < Accumulator<kKeys>::kPerRow; ++element) {
      if ((shown[element / 32] & (1U << element % 32)) == 0) {
        scores.at(half, element) = ptx::negative_infinity();
      }
    }
  }
}

// The running maximum and sum of a thread's two rows. Maxima are in the units of the scores as
// given; sums cover this thread's columns only, until `statistics` joins the quad's.
class OnlineSoftmax {
 public:
  // Turns scores into exp2((score - max) * log2_scale), and gives the factors by which whatever
  // was accumulated before must shrink. `log2_scale` is positive.
  template <int kKeys>
  TILEWISE_INLINE void absorb(Accumulator<kKeys>& scores, float log2_scale, float (&shrink)[2]) {
    float offsets[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float previous = max_[half];
      max_[half] = row_max(scores, half, previous);
      shrink[half] = ptx::exp2_approx((previous - max_[half]) * log2_scale);
      offsets[half] = max_[half] * log2_scale;
    }

    // One FMA scales a score and subtracts the offset, but leaves the offset's rounding error in
    // the exponent. Rows where that error would matter subtract their maximum exactly, first.
    const bool huge[2] = {fabsf(offsets[0]) > kLargestOffset, fabsf(offsets[1]) > kLargestOffset};
    if (__builtin_expect(ptx::any_lane(huge[0] || huge[1]), false)) {
      const float exact[2] = {huge[0] ? max_[0] : 0, huge[1] ? max_[1] : 0};
      scores.for_each([&](float& score, int half, int) { score -= exact[half]; });
      offsets[0] = huge[0] ? 0 : offsets[0];
      offsets[1] = huge[1] ? 0 : offsets[1];
    }

    sum_[0] *= shrink[0];
    sum_[1] *= shrink[1];
    scores.for_each([&](float& score, int half, int) {
      score = ptx::exp2_approx(fmaf(score, log2_scale, -offsets[half]));
      sum_[half] += score;
    });
  }

  // `scale` takes the scores as given to natural units.
  [[nodiscard]] TILEWISE_INLINE RowStatistics statistics(int half, float scale) const {
    float sum = sum_[half];
    sum += ptx::from_lane_xor(sum, 1);
    sum += ptx::from_lane_xor(sum, 2);
    return {sum == 0 ? RowStatistics::kLowest : max_[half] * scale, sum};
  }

 private:
  static constexpr float kLargestOffset = 1024;  // leaves an error under 2^-15

  template <int kKeys>
  TILEWISE_INLINE static float row_max(Accumulator<kKeys>& scores, int half, float previous) {
    float chains[2] = {fmaxf(previous, scores.at(half, 0)), scores.at(half, 1)};
#pragma unroll
    for (int element = 2; element < Accumulator<kKeys>::kPerRow; ++element) {
      chains[element % 2] = fmaxf(chains[element % 2], scores.at(half, element));
    }
    float max = fmaxf(chains[0], chains[1]);
    max = fmaxf(max, ptx::from_lane_xor(max, 1));
    return fmaxf(max, ptx::from_lane_xor(max, 2));
  }

  float max_[2] = {RowStatistics::kLowest, RowStatistics::kLowest};
  float sum_[2] = {0, 0};
};

}  // namespace tilewise::tile
