// Where the keys and values of a paged cache lie.
#pragma once

#include "core/batch.hpp"

namespace tilewise::core {

// Two dimensions of 32- or 64-bit integers.
struct IndexTable {
  IndexArray entries;  // of stride 1
  i64 row_stride = 0;
  i64 column_stride = 0;

  [[nodiscard]] TILEWISE_INLINE bool given() const { return entries.data != nullptr; }

  [[nodiscard]] TILEWISE_INLINE i64 index(i64 row, i64 column) const {
    return row * row_stride + column * column_stride;
  }

  [[nodiscard]] TILEWISE_INLINE i64 at(i64 row, i64 column) const {
    return entries[index(row, column)];
  }
};

// A place in the pool. K's and V's batch dimension counts pages, and their rows the slots of one.
struct Slot {
  int page = -1;
  int offset = 0;

  [[nodiscard]] TILEWISE_INLINE bool exists() const { return page >= 0; }
};

// A page's number just as it was loaded, so that a GPU need not wait for it until it is used.
struct UncheckedSlot {
  u32 low_bits = ~0U;
  u32 high_bits = 0;
  int offset = 0;
};

struct Pages {
  IndexTable table;  // (sequences, columns); without it, sequence s has the one page s
  int size = 0;      // slots in a page; 0 when the keys are not paged
  int count = 0;     // pages in the pool

  [[nodiscard]] TILEWISE_INLINE bool enabled() const { return size > 0; }

  // -1 for a number outside the pool: on a GPU nobody has checked the table.
  [[nodiscard]] TILEWISE_INLINE int checked(i64 page) const {
    return static_cast<u64>(page) < static_cast<u64>(count) ? static_cast<int>(page) : -1;
  }

  // `row` is Sequence::k_start plus the key, and less than Batch::k_rows.
  [[nodiscard]] TILEWISE_INLINE UncheckedSlot look_up(int sequence, int row) const {
    const u32 column = static_cast<u32>(row) / static_cast<u32>(size);
    UncheckedSlot found = {static_cast<u32>(sequence), 0, row - static_cast<int>(column) * size};
    if (table.given()) {
      const char* entry = static_cast<const char*>(table.entries.data) +
                          table.index(sequence, column) * (table.entries.wide ? 8 : 4);
      found.low_bits = load_unaligned<u32>(entry);
      found.high_bits = table.entries.wide ? load_unaligned<u32>(entry + 4) : 0;
    }
    return found;
  }

  [[nodiscard]] TILEWISE_INLINE Slot checked(const UncheckedSlot& slot) const {
    const bool in_pool = slot.high_bits == 0 && slot.low_bits < static_cast<u32>(count);
    return {in_pool ? static_cast<int>(slot.low_bits) : -1, slot.offset};
  }

  [[nodiscard]] TILEWISE_INLINE Slot slot(int sequence, int row) const {
    return checked(look_up(sequence, row));
  }
};

// Groups of sequences whose first keys lie in the same slots. Each member has one query and no
// padding, and its own key is not among the shared ones. Members take neighbouring places in a list
// of all sequences. The table has a row for each sequence, and kColumns columns of 32 bits.
struct SharedPrefixes {
  enum Column : u8 {
    kKeys,        // how many keys sequence `row` shares with its group; 0 if it is in none
    kMember,      // the sequence at place `row`
    kGroupBegin,  // the places of the group that place `row` is in; empty if it is in none
    kGroupEnd,
    kColumns
  };

  IndexTable table;

  [[nodiscard]] TILEWISE_INLINE bool given() const { return table.given(); }

  [[nodiscard]] TILEWISE_INLINE int keys(int index, const Sequence& sequence) const {
    return given() && sequence.queries == 1 ? bounded(index, kKeys, greater(sequence.keys - 1, 0))
                                            : 0;
  }

  [[nodiscard]] TILEWISE_INLINE int member(int place, int sequences) const {
    return bounded(place, kMember, sequences - 1);
  }

  [[nodiscard]] TILEWISE_INLINE Range group(int place, int sequences) const {
    return {bounded(place, kGroupBegin, sequences), bounded(place, kGroupEnd, sequences)};
  }

 private:
  [[nodiscard]] TILEWISE_INLINE int bounded(int row, Column column, int most) const {
    const char* entry = static_cast<const char*>(table.entries.data) + table.index(row, column) * 4;
    return clamped(load_unaligned<int>(entry), 0, most);
  }
};

}  // namespace tilewise::core
