// A checked append, and where each of its rows goes.
#pragma once

#include "core/pages.hpp"
#include "core/strided.hpp"

namespace tilewise::core {

// With c and s from a row's position, the pair (x, y) becomes (x c - y s, y c + x s).
struct Rotary {
  Strided cos, sin;  // rows are positions, and columns pairs
  int positions = 0;
  int pairs = 0;  // 0: nothing is rotated
  bool interleaved = false;
  bool queries_advance = true;

  [[nodiscard]] TILEWISE_INLINE bool covers(i64 position) const {
    return pairs == 0 || (position >= 0 && position < positions);
  }
  [[nodiscard]] TILEWISE_INLINE int first_of(int pair) const {
    return interleaved ? 2 * pair : pair;
  }
  [[nodiscard]] TILEWISE_INLINE int second_of(int pair) const {
    return interleaved ? 2 * pair + 1 : pair + pairs;
  }
};

struct AppendProblem {
  // Its queries are the new rows, k_rows is the room in a row of the table, and key_lengths are
  // those before the append. Packed rows that have slots form one unpacked sequence.
  Batch batch;
  Pages pages;
  IndexTable slots, positions;  // (slabs, rows)
  int query_rows = 0;           // of one slab of q
  int heads = 0;                // 0 without q
  int kv_heads = 0;
  int head_dim = 0;
  int value_dim = 0;
  Strided k, v, k_pages, v_pages, q, q_out;
  Strided k_scale, v_scale;  // by KV head; null stands for 1
  Rotary rotary;

  // Of a row of k. Does not exist if the row is to be skipped.
  [[nodiscard]] TILEWISE_INLINE Slot slot(int slab, int row) const {
    if (slots.given()) {
      const i64 slot = slots.at(slab, row);
      return slot < 0 ? Slot{}
                      : Slot{pages.checked(slot / pages.size), static_cast<int>(slot % pages.size)};
    }
    const int index = batch.sequence_of(slab, row);
    const Sequence sequence = batch.sequence(index);
    const i64 used = batch.key_lengths[index];
    const int token = row - sequence.q_start;
    const bool fits = used >= 0 && used <= batch.k_rows - sequence.queries;
    return fits && Range{0, sequence.queries}.contains(token)
               ? pages.slot(index, static_cast<int>(used) + token)
               : Slot{};
  }

  // Only for a rotated row. A query outside the rotary table becomes NaN on a GPU.
  [[nodiscard]] TILEWISE_INLINE i64 position(int slab, int row, bool is_query) const {
    if (positions.given()) {
      return positions.at(slab, row);
    }
    const int index = batch.sequence_of(slab, row);
    const bool advances = !is_query || rotary.queries_advance;
    return lesser<i64>(batch.key_lengths[index], kMaxLength) +
           (advances ? row - batch.sequence(index).q_start : 0);
  }
};

}  // namespace tilewise::core
