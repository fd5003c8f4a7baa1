// core::RandomStream for all rows of a panel at once.
#pragma once

#ifdef __SSE2__
#include <immintrin.h>
#endif

#include "core/philox.hpp"
#include "cpu/kernel/panel.hpp"

namespace tilewise::cpu::TILEWISE_ISA {

// Of each lane's low word. Compilers do not find this instruction by themselves.
TILEWISE_INLINE Vector<u64> widening_product(Vector<u64> words, u32 factor) {
  // NOLINTBEGIN(portability-simd-intrinsics)
#if TILEWISE_VECTOR_BYTES == 64
  return bit_cast<Vector<u64>>(
      _mm512_maskz_mul_epu32(0xff, bit_cast<__m512i>(words), _mm512_set1_epi64(factor)));
#elif TILEWISE_VECTOR_BYTES == 32
  return bit_cast<Vector<u64>>(
      _mm256_mul_epu32(bit_cast<__m256i>(words), _mm256_set1_epi64x(factor)));
#elif defined(__SSE2__)
  return bit_cast<Vector<u64>>(_mm_mul_epu32(bit_cast<__m128i>(words), _mm_set1_epi64x(factor)));
#else
  return (words & 0xffffffff) * factor;
#endif
  // NOLINTEND(portability-simd-intrinsics)
}

// By lane of a panel's line.
struct alignas(kCacheLine) RandomStreams {
  u32 key[kPanelRows<float>];
  u32 offset[kPanelRows<float>];
};

// The random bits of one vector of a line.
template <class Scalar>
class LaneDraws {
 public:
  // Queries or keys that differ only in this bit share a draw.
  static constexpr int kPairBit = 8;
  using Bits = Vector<int, kLanes<Scalar>>;
  using Words = Vector<u32>;

  LaneDraws(const RandomStreams& streams, const Panel<Scalar>& panel, int first_lane) {
    for (int lane = 0; lane < kLanes<Scalar>; ++lane) {
      stream_key_[lane] = streams.key[first_lane + lane];
      stream_offset_[lane] = streams.offset[first_lane + lane];
      query_[lane] = panel.places[first_lane + lane].query;
      key_in_line_[lane] = (first_lane + lane) / panel.width;
    }
  }

  // For the line that starts at `key`, and for its pair.
  [[nodiscard]] TILEWISE_INLINE Words draw(int key) const {
    const Words first = query_ & ~u32{kPairBit};
    const Words second = (keys_of(key) & ~u32{kPairBit}) + stream_offset_;
    const Pair even = philox(widen(first), widen(second), widen(stream_key_));
    const Pair odd = philox(widen(first) >> 32, widen(second) >> 32, widen(stream_key_) >> 32);
    return (query_ & kPairBit) == 0 ? interleave(even.first, odd.first)
                                    : interleave(even.second, odd.second);
  }

  [[nodiscard]] TILEWISE_INLINE Bits bits(Words drawn, int key) const {
    const Words halves = (keys_of(key) & kPairBit) == 0 ? drawn & 0xffff : drawn >> 16;
    return load_as<Bits>(&halves);
  }

 private:
  // Only the low word of each lane counts.
  struct Pair {
    Vector<u64> first;
    Vector<u64> second;
  };

  [[nodiscard]] TILEWISE_INLINE Words keys_of(int key) const {
    return key_in_line_ + static_cast<u32>(key);
  }

  TILEWISE_INLINE static Vector<u64> widen(Words words) { return bit_cast<Vector<u64>>(words); }

  TILEWISE_INLINE static Words interleave(Vector<u64> even, Vector<u64> odd) {
    return bit_cast<Words>((even & 0xffffffff) | odd << 32);
  }

  TILEWISE_INLINE static Pair philox(Vector<u64> first, Vector<u64> second, Vector<u64> key) {
    TILEWISE_UNROLL
    for (int round = 0; round < core::kPhiloxRounds; ++round, key += core::kPhiloxKeyStep) {
      const Vector<u64> product = widening_product(first, core::kPhiloxMultiplier);
      first = product >> 32 ^ key ^ second;
      second = product;
    }
    return {first, second};
  }

  Words stream_key_{};
  Words stream_offset_{};
  Words query_{};
  Words key_in_line_{};
};

// Zeroes each entry whose random bits are below `threshold`, and multiplies the rest by `gain`.
template <class Scalar>
[[gnu::noinline]] void drop_at_random(const ScoreTile<Scalar>& tile, const RandomStreams& streams,
                                      u32 threshold, Scalar gain) {
  constexpr int kPairBit = LaneDraws<Scalar>::kPairBit;
  const int width = tile.panel.width;
  const int step = tile.panel.keys_per_line;
  const Range keys{tile.first_key, tile.first_key + tile.keys};
  for (int lane = 0; lane < tile.panel.line_size; lane += kLanes<Scalar>) {
    const LaneDraws<Scalar> draws(streams, tile.panel, lane);
    Scalar* const entries = tile.scores + lane;
    const auto drop = [&](Vector<u32> drawn, int key) TILEWISE_INLINE_LAMBDA {
      Scalar* const at = entries + (key - keys.begin) * width;
      const auto bits = __builtin_convertvector(draws.bits(drawn, key), Vector<Scalar>);
      store(at, bits < static_cast<Scalar>(threshold) ? Vector<Scalar>{} : load(at) * gain);
    };
    for (int key = keys.begin; key < keys.end; key += step) {
      const int pair = key ^ kPairBit;
      const bool paired = step <= kPairBit && keys.contains(pair);
      if (paired && pair < key) {
        continue;
      }
      const Vector<u32> drawn = draws.draw(key);
      drop(drawn, key);
      if (paired) {
        drop(drawn, pair);
      }
    }
  }
}

}  // namespace tilewise::cpu::TILEWISE_ISA
