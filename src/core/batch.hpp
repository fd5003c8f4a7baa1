#pragma once

#include "core/base.hpp"

namespace tilewise::core {

// Offsets or lengths, as 32- or 64-bit integers.
struct IndexArray {
  const void* data = nullptr;
  i64 stride = 0;
  bool wide = false;

  [[nodiscard]] TILEWISE_INLINE i64 operator[](i64 index) const {
    const char* bytes = static_cast<const char*>(data);
    return wide ? load_unaligned<i64>(bytes + index * stride * 8)
                : load_unaligned<int>(bytes + index * stride * 4);
  }

  [[nodiscard]] TILEWISE_INLINE int bounded(i64 index, int low, int high) const {
    return static_cast<int>(clamped<i64>((*this)[index], low, high));
  }
};

// Where one sequence lies among its tensors' rows.
struct Sequence {
  int q_start = 0;
  int queries = 0;
  int k_start = 0;
  int keys = 0;
};

struct Batch {
  int sequences = 0;
  int q_rows = 0;  // of one sequence, or of all when packed
  int k_rows = 0;  // the same; with pages, the slots that a row of the table has room for
  IndexArray q_offsets;
  IndexArray k_offsets;  // never with pages
  IndexArray key_lengths;
  IndexArray key_starts;  // only with pages: padding, which key_lengths includes

  [[nodiscard]] TILEWISE_INLINE bool packed() const { return q_offsets.data != nullptr; }

  // Whether only the arrays, which may be on a GPU, tell how long each sequence is.
  [[nodiscard]] TILEWISE_INLINE bool hides_lengths() const {
    return packed() || k_offsets.data != nullptr || key_lengths.data != nullptr ||
           key_starts.data != nullptr;
  }

  // The size of the tensors' batch dimension.
  [[nodiscard]] TILEWISE_INLINE int slabs() const { return packed() ? 1 : sequences; }

  // Stays inside the tensors whatever the arrays hold: on a GPU nobody has checked them.
  [[nodiscard]] TILEWISE_INLINE Sequence sequence(int index) const {
    Sequence found{0, q_rows, 0, k_rows};
    if (packed()) {
      found.q_start = q_offsets.bounded(index, 0, q_rows);
      found.queries = q_offsets.bounded(index + 1, found.q_start, q_rows) - found.q_start;
    }
    if (k_offsets.data != nullptr) {
      found.k_start = k_offsets.bounded(index, 0, k_rows);
      found.keys = k_offsets.bounded(index + 1, found.k_start, k_rows) - found.k_start;
    }
    if (key_lengths.data != nullptr) {
      found.keys = key_lengths.bounded(index, 0, found.keys);
    }
    if (key_starts.data != nullptr) {
      found.k_start = key_starts.bounded(index, 0, found.keys);
      found.keys -= found.k_start;
    }
    return found;
  }

  // The sequence that a row of queries belongs to; for a row in none, a neighbour.
  [[nodiscard]] TILEWISE_INLINE int sequence_of(int slab, int row) const {
    if (!packed()) {
      return slab;
    }
    int low = 0;
    for (int high = sequences - 1; low < high;) {
      const int middle = (low + high + 1) / 2;
      if (q_offsets[middle] <= row) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return low;
  }
};

}  // namespace tilewise::core
