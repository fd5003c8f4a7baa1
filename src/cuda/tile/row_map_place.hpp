#pragma once

#include "core/strided.hpp"

namespace tilewise::tile {

// Coordinates in a tensor map whose tiles can be cut off after any row, with zeros for the rest.
//
// Beside its columns, the map has a dimension of rows exactly one tile long, and a fine and a
// coarse one that together spell any offset, a negative one by wrapping round. A load that lacks
// its last n rows starts at row n, from an offset n rows early: it begins at the right address,
// and leaves the rows' dimension, so that TMA fills in zeros, just where its own rows end.
// The map's base stays inside the tensor, because filling in zeros faults on an unmapped one.
struct RowMapPlace {
  static constexpr int kFineShift = 4;
  static constexpr int kCoarseShift = 34;
  static constexpr core::u64 kSteps = 1 << 30;  // of either

  int row;
  int fine;
  int coarse;

  // A tensor of one row has stride 0, but a map needs some stride.
  TILEWISE_INLINE static constexpr core::i64 row_stride(const core::Strided& tensor, int size) {
    return core::greater<core::i64>(tensor.row_stride, 16 / size);
  }

  // `size` is that of an element.
  TILEWISE_INLINE static constexpr RowMapPlace of(const core::Strided& tensor, int size, int batch,
                                                  int head, int first_row, int missing_rows) {
    const core::i64 start =
        tensor.index(batch, head) + (first_row - missing_rows) * row_stride(tensor, size);
    const auto bytes = static_cast<core::u64>(size * start);
    return {missing_rows, static_cast<int>((bytes >> kFineShift) % kSteps),
            static_cast<int>(bytes >> kCoarseShift)};
  }
};

}  // namespace tilewise::tile
