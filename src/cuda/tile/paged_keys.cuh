#pragma once

#include "core/problem.hpp"

namespace tilewise::tile {

// One head of the keys that any of a sequence's queries sees. The table is not read for others:
// pages behind a window may have been given back.
struct PagedKeys {
  int batch;
  int head;
  int first_row;
  core::Range seen;

  TILEWISE_INLINE static PagedKeys of(const core::Band& band, const core::Sequence& sequence,
                                      int batch, int head) {
    return {batch, head, sequence.k_start, {band.keys(sequence, 0).begin, sequence.keys}};
  }

  // Where `count` keys in one page start, if any of them is seen.
  [[nodiscard]] TILEWISE_INLINE core::UncheckedSlot look_up(const core::Pages& pages, int key,
                                                            int count = 1) const {
    return key + count > seen.begin && key < seen.end ? pages.look_up(batch, first_row + key)
                                                      : core::UncheckedSlot{};
  }

  template <class Value>
  [[nodiscard]] TILEWISE_INLINE const Value* row(const core::Strided& pool,
                                                 const core::Slot& slot) const {
    return slot.exists() ? pool.at<const Value>(slot.page, head, slot.offset) : nullptr;
  }
};

}  // namespace tilewise::tile
