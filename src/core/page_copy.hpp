// The copies on write of a paged cache.
#pragma once

#include "core/base.hpp"

namespace tilewise::core {

// Of a page's first `slots` slots, in every layer.
struct PageCopy {
  int from = 0;
  int to = 0;
  int slots = 0;
};

// A pool's keys or its values: (layers, pages, page_size) slots, with no gaps.
struct PoolHalf {
  u8* data = nullptr;
  i64 slot_bytes = 0;
  int layers = 0;
  int pages = 0;
  int page_size = 0;

  [[nodiscard]] TILEWISE_INLINE u8* page(int layer, int number) const {
    return data + (((i64{layer} * pages) + number) * page_size * slot_bytes);
  }
};

}  // namespace tilewise::core
