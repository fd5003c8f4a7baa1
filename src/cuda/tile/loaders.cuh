// The only code that turns a tile of Q, K or V into addresses. A whole warp calls a loader, which
// arrives on a barrier when the tile is there. Rows that do not exist are zeroed, never read:
// they may hold NaN, and 0 * NaN is NaN.
#pragma once

#include "cuda/tile/row_map_place.hpp"
#include "cuda/tile/tiles.cuh"

namespace tilewise::tile {

// Rows [first, first + count) of one head.
struct RowSpan {
  int batch;
  int head;
  int first;
  int count;
};

template <class Tile, class Copy>
TILEWISE_INLINE void for_each_panel(const core::Strided& tensor, const RowSpan& rows,
                                    const Copy& copy) {
  const RowMapPlace place =
      RowMapPlace::of(tensor, rows.batch, rows.head, rows.first, Tile::kRows - rows.count);
#pragma unroll
  for (int panel = 0; panel < Tile::kPanels; ++panel) {
    copy(panel, {panel * kPanelColumns, place.row, place.fine, place.coarse});
  }
}

template <class Tile>
TILEWISE_INLINE void load_with_tma(Tile& tile, const void* map, const core::Strided& tensor,
                                   const RowSpan& rows, ptx::Barrier& filled) {
  if (ptx::elect_one()) {
    filled.arrive_expecting(sizeof(Tile));
    for_each_panel<Tile>(tensor, rows, [&](int panel, const int(&at)[4]) {
      ptx::tensor_load(tile.address() + panel * Tile::kPanelBytes, map, at, filled);
    });
  }
}

// Brings into L2 what a load into such a tile will read.
template <class Tile>
TILEWISE_INLINE void prefetch_with_tma(const Tile& /*tile*/, const void* map,
                                       const core::Strided& tensor, const RowSpan& rows) {
  if (ptx::elect_one()) {
    for_each_panel<Tile>(tensor, rows,
                         [&](int, const int(&at)[4]) { ptx::tensor_prefetch(map, at); });
  }
}

// Needs no TMA: `row_address(r)` may put each row anywhere. Rows are aligned to kGranule bytes and
// contiguous, unless kGranule is one element.
template <int kGranule, class Tile, class RowAddress>
TILEWISE_INLINE void gather(Tile& tile, const core::Strided& tensor, int rows, int columns,
                            const RowAddress& row_address, ptx::Barrier& filled) {
  constexpr int kWidth = kGranule / 2;
  constexpr int kPieces = Tile::kColumns / kWidth;
  constexpr int kLanesPerRow = kPieces % 32 == 0 ? 32 : kPieces % 16 == 0 ? 16 : 8;
  constexpr int kPasses = core::ceil_div(kPieces, kLanesPerRow);

#pragma unroll 2
  for (int row = ptx::lane() / kLanesPerRow; row < Tile::kRows; row += 32 / kLanesPerRow) {
    const u16* source = row_address(row < rows ? row : 0);
    const int length = row < rows ? columns : 0;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int column = (pass * kLanesPerRow + ptx::lane() % kLanesPerRow) * kWidth;
      if constexpr (kWidth == 1) {
        *reinterpret_cast<u16*>(tile.bytes + swizzled_offset(Tile::kRows, row, column)) =
            column < length ? __ldg(source + column * tensor.column_stride) : u16{0};
      } else {
        const int bytes = 2 * core::clamped(length - column, 0, kWidth);
        ptx::copy_async<kGranule>(tile.address(row, column), source + column, bytes);
      }
    }
  }
  ptx::wait_for_async_copies();
  ptx::fence_async_proxy();
  __syncwarp();
  filled.arrive_as_warp();
}

template <int kGranule, class Tile>
TILEWISE_INLINE void load_rows(Tile& tile, const void* map, const core::Strided& tensor,
                               const RowSpan& rows, int columns, ptx::Barrier& filled) {
  if constexpr (kGranule == kByTma) {
    load_with_tma(tile, map, tensor, rows, filled);
  } else {
    const u16* first = tensor.at<const u16>(rows.batch, rows.head, rows.first);
    const auto row_address = [&](int row) { return first + row * tensor.row_stride; };
    gather<kGranule>(tile, tensor, rows.count, columns, row_address, filled);
  }
}

// Makes the barrier of the tile loaded next wait for these bytes too.
TILEWISE_INLINE void load_beside(void* destination, const void* source, int bytes,
                                 ptx::Barrier& filled) {
  if (ptx::elect_one()) {
    filled.expect(bytes);
    ptx::bulk_load(ptx::shared_address(destination), source, bytes, filled);
  }
  __syncwarp();
}

}  // namespace tilewise::tile
