#pragma once

#include "core/batch.hpp"

namespace tilewise::core {

// Visibility with per-row bounds: causal masks, windows and sequence ends. Queries and keys are
// counted from their sequence's start. Neither bound ever falls as the query grows.
struct Band {
  int left = kMaxLength;
  int right = kMaxLength;
  bool top_left = false;

  // The key that `query` is aligned with; it may lie outside the sequence.
  [[nodiscard]] TILEWISE_INLINE constexpr int diagonal(const Sequence& sequence, int query) const {
    return top_left ? query : query + (sequence.keys - sequence.queries);
  }

  [[nodiscard]] TILEWISE_INLINE constexpr Range keys(const Sequence& sequence, int query) const {
    const int center = diagonal(sequence, query);
    return {clamped(center - left, 0, sequence.keys),
            clamped(center + right + 1, 0, sequence.keys)};
  }

  // The transpose of `keys`, for a key inside the sequence.
  [[nodiscard]] TILEWISE_INLINE constexpr Range queries(const Sequence& sequence, int key) const {
    const int center = key - diagonal(sequence, 0);
    return {clamped(center - right, 0, sequence.queries),
            clamped(center + left + 1, 0, sequence.queries)};
  }
};

}  // namespace tilewise::core
