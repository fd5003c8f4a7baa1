// Counter-based random bits for dropout: Philox-2x32-10 (Salmon et al., 2011).
#pragma once

#include "core/base.hpp"

namespace tilewise::core {

inline constexpr int kPhiloxRounds = 10;
inline constexpr u32 kPhiloxMultiplier = 0xd256d193U;
inline constexpr u32 kPhiloxKeyStep = 0x9e3779b9U;

struct WordPair {
  u32 first;
  u32 second;
};

TILEWISE_INLINE constexpr WordPair philox(WordPair counter, u32 key) {
  for (int round = 0; round < kPhiloxRounds; ++round, key += kPhiloxKeyStep) {
    const u64 product = u64{kPhiloxMultiplier} * counter.first;
    counter = {static_cast<u32>(product >> 32) ^ key ^ counter.second, static_cast<u32>(product)};
  }
  return counter;
}

// Sixteen bits for each (query, key) of one head, both counted from their sequence's start.
//
// One draw serves queries {q, q + 8} and keys {k, k + 8}, where bit 3 of q and k is clear: a GPU
// thread holds all four whether its tile of scores is transposed or not. The query picks the word
// and the key picks its half, the low one first.
struct RandomStream {
  u32 key;
  u32 offset;

  TILEWISE_INLINE static constexpr RandomStream of(u64 seed, int batch, int head) {
    const WordPair place = {static_cast<u32>(batch), static_cast<u32>(head)};
    const WordPair mixed =
        philox(philox(place, static_cast<u32>(seed)), static_cast<u32>(seed >> 32));
    return {mixed.first, mixed.second};
  }

  [[nodiscard]] TILEWISE_INLINE constexpr WordPair draw(u32 first_query, u32 first_key) const {
    return philox({first_query, first_key + offset}, key);
  }
};

}  // namespace tilewise::core
