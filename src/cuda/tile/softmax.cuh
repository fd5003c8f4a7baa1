// Masking and the online softmax, on a tile of scores in registers.
#pragma once

#include "cuda/tile/variant.cuh"

namespace tilewise::tile {

inline constexpr float kLog2E = 1.4426950408889634F;

// One FMA can scale a score and subtract the maximum, but it leaves the rounding error of the
// scaled maximum in the exponent. Up to here that error is under 2^-14.
TILEWISE_INLINE bool is_huge(float max) { return fabsf(max) > 512; }

// Hides the columns outside each row's range. A bit mask turns into predicates seven at a time,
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

// Of this thread's columns.
template <int kKeys>
TILEWISE_INLINE float own_max(Accumulator<kKeys>& scores, int half) {
  float chains[2] = {scores.at(half, 0), scores.at(half, 1)};
#pragma unroll
  for (int element = 2; element < Accumulator<kKeys>::kPerRow; ++element) {
    chains[element % 2] = fmaxf(chains[element % 2], scores.at(half, element));
  }
  return fmaxf(chains[0], chains[1]);
}

// The greatest of them and a `positive` number. Positive floats are in the order of their bits, and
// Hopper compares three integers at a time.
template <int kKeys>
TILEWISE_INLINE float own_max_above(float positive, Accumulator<kKeys>& scores, int half) {
  const auto bits = [&](int element) { return __float_as_int(scores.at(half, element)); };
  int chains[2] = {__float_as_int(positive), 0};
#pragma unroll
  for (int element = 0; element < Accumulator<kKeys>::kPerRow; element += 2) {
    int& chain = chains[element / 2 % 2];
    chain = max(max(chain, bits(element)), bits(element + 1));
  }
  return __int_as_float(max(chains[0], chains[1]));
}

template <int kKeys>
TILEWISE_INLINE float row_max(Accumulator<kKeys>& scores, int half) {
  return ptx::quad_max(own_max(scores, half));
}

// Leaves scores from which exp2(score * scale * log2(e) - offset) is exp(score * scale - max).
// Rows whose maximum is not huge keep their bits: a result never depends on its neighbours.
template <int kTiles, int kKeys>
TILEWISE_INLINE void find_offsets(Accumulator<kKeys>* scores, const float (&scale)[2],
                                  const float (*max)[2], float (*offsets)[2]) {
  float largest = 0;
#pragma unroll
  for (int row = 0; row < 2 * kTiles; ++row) {
    offsets[row / 2][row % 2] = max[row / 2][row % 2] * kLog2E;
    largest = fmaxf(largest, fabsf(max[row / 2][row % 2]));
  }
  if (ptx::kFullPrecision || __builtin_expect(ptx::any_lane(is_huge(largest)), false)) {
    const float inverse_scale[2] = {1 / scale[0], 1 / scale[1]};
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const auto is_exact = [&](int half) {
        return ptx::kFullPrecision || is_huge(max[tile][half]);
      };
      // The product is rounded as the maximum was, since kernels are compiled with --fmad=false.
      scores[tile].for_each([&](float& score, int half, int) {
        score =
            is_exact(half) ? (score * scale[half] - max[tile][half]) * inverse_scale[half] : score;
      });
      offsets[tile][0] = is_exact(0) ? 0 : offsets[tile][0];
      offsets[tile][1] = is_exact(1) ? 0 : offsets[tile][1];
    }
  }
}

// The running maximum and sum of a thread's two rows. Sums cover this thread's columns only, until
// `statistics` joins the quad's. `scale` is positive, and 1 in full precision.
class OnlineSoftmax {
 public:
  // Turns scores into exp(score * scale - max), and gives the factors by which whatever was
  // accumulated before must shrink.
  template <int kKeys>
  TILEWISE_INLINE void absorb(Accumulator<kKeys>& scores, float scale, float (&shrink)[2]) {
    float max[2];
    float offsets[2];
    raise_max(scores, scale, max, shrink);
    find_offsets<1>(&scores, {scale, scale}, &max, &offsets);
    exponentiate(scores, scale, offsets, shrink);
  }

  template <int kKeys>
  TILEWISE_INLINE void raise_max(Accumulator<kKeys>& scores, float scale, float (&max)[2],
                                 float (&shrink)[2]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      max[half] = fmaxf(max_[half], row_max(scores, half) * scale);
      shrink[half] = ptx::exp2_approx((max_[half] - max[half]) * kLog2E);
      max_[half] = max[half];
    }
  }

  template <int kKeys>
  TILEWISE_INLINE void exponentiate(Accumulator<kKeys>& scores, float scale,
                                    const float (&offsets)[2], const float (&shrink)[2]) {
    sum_[0] *= shrink[0];
    sum_[1] *= shrink[1];
    // In full precision a tile is summed apart, so that small weights are not rounded away.
    float tile_sums[2] = {0, 0};
    scores.for_each([&](float& score, int half, int) {
      score = ptx::exp2_approx(fmaf(score, scale * kLog2E, -offsets[half]));
      (ptx::kFullPrecision ? tile_sums : sum_)[half] += score;
    });
    if constexpr (ptx::kFullPrecision) {
      sum_[0] += tile_sums[0];
      sum_[1] += tile_sums[1];
    }
  }

  [[nodiscard]] TILEWISE_INLINE RowStatistics statistics(int half) const {
    return {max_[half], ptx::quad_sum(sum_[half])};
  }

 private:
  float max_[2] = {RowStatistics::kLowest, RowStatistics::kLowest};
  float sum_[2] = {0, 0};
};

}  // namespace tilewise::tile
