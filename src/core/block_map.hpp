#pragma once

#include "core/strided.hpp"

namespace tilewise::core {

// Both sides of a block are multiples of this, so no edge cuts a vector or a warp's fragment.
inline constexpr int kBlockStep = 16;

// What a map says of the blocks that a rectangle of scores touches.
struct Coverage {
  bool any_listed = true;
  bool all_listed = true;
  bool all_full = false;
};

// The scores, cut into blocks. Those outside the map are not listed.
struct BlockMap {
  Strided listed;  // bytes: whether anything in a block may be seen
  Strided full;    // whether the mask that the map belongs to shows all of it; may be null
  int block_queries = 0;
  int block_keys = 0;
  int rows = 0;
  int columns = 0;

  [[nodiscard]] TILEWISE_INLINE bool enabled() const { return block_queries > 0; }

  [[nodiscard]] TILEWISE_INLINE bool lists(int batch, int head, int row, int column) const {
    return row < rows && column < columns && *listed.at<const u8>(batch, head, row, column) != 0;
  }

  // No range is empty.
  [[nodiscard]] TILEWISE_INLINE Coverage cover(int batch, Range heads, Range queries,
                                               Range keys) const {
    if (!enabled()) {
      return {};
    }
    if (listed.head_stride == 0 && full.head_stride == 0) {
      heads.end = heads.begin + 1;
    }
    const Range down = {queries.begin / block_queries, (queries.end - 1) / block_queries + 1};
    const Range across = {keys.begin / block_keys, (keys.end - 1) / block_keys + 1};
    Coverage found = {false, true, full.data != nullptr};
    for (int head = heads.begin; head < heads.end; ++head) {
      for (int row = down.begin; row < down.end; ++row) {
        for (int column = across.begin; column < across.end; ++column) {
          if (lists(batch, head, row, column)) {
            found.any_listed = true;
            found.all_full = found.all_full && *full.at<const u8>(batch, head, row, column) != 0;
          } else {
            found.all_listed = false;
          }
        }
      }
    }
    return found;
  }
};

}  // namespace tilewise::core
