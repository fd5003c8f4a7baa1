// Turns a tile of Q, K or V into addresses. A whole warp calls a loader, which
// arrives on a barrier when the tile is there. Rows that do not exist are zeroed, never read:
// they may hold NaN, and 0 * NaN is NaN.
#pragma once

#include "core/pages.hpp"
#include "cuda/tile/gather.cuh"
#include "cuda/tile/row_map_place.hpp"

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
  const RowMapPlace place = RowMapPlace::of(tensor, Tile::kSize, rows.batch, rows.head, rows.first,
                                            Tile::kRows - rows.count);
#pragma unroll
  for (int byte = 0; byte < Tile::kRowBytes; byte += kPanelRowBytes) {
    copy(byte, {byte / Tile::kSize, place.row, place.fine, place.coarse});
  }
}

template <class Tile>
TILEWISE_INLINE void load_with_tma(Tile& tile, const void* map, const core::Strided& tensor,
                                   const RowSpan& rows, ptx::Barrier& filled) {
  if (ptx::elect_one()) {
    filled.arrive_expecting(sizeof(Tile));
    for_each_panel<Tile>(tensor, rows, [&](int byte, const int(&at)[4]) {
      ptx::tensor_load(tile.address(0, byte), map, at, filled);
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

template <int kGranule, class Tile>
TILEWISE_INLINE void load_rows(Tile& tile, const void* map, const core::Strided& tensor,
                               const RowSpan& rows, int columns, ptx::Barrier& filled) {
  if constexpr (kGranule == kByTma) {
    load_with_tma(tile, map, tensor, rows, filled);
  } else {
    const auto* first = tensor.at<const Stored<Tile::kType>>(rows.batch, rows.head, rows.first);
    const auto row_address = [&](int row) {
      return row < rows.count ? first + row * tensor.row_stride : nullptr;
    };
    gather<kGranule, Tile::kType>(tile, tensor, columns, row_address, filled);
  }
}

// The tile comes in pieces that each lie in one page. Lane p has the slot of piece p, and the
// number of rows that the sequence has from there on.
template <int kPieceRows, class Tile>
TILEWISE_INLINE void load_pieces_with_tma(Tile& tile, const void* map, const core::Strided& pool,
                                          int head, const core::Slot& slot, int rows,
                                          ptx::Barrier& filled) {
  const RowMapPlace place = slot.exists() ? RowMapPlace::of(pool, Tile::kSize, slot.page, head,
                                                            slot.offset, max(kPieceRows - rows, 0))
                                          : RowMapPlace{kPieceRows, 0, 0};
  if (ptx::elect_one()) {
    filled.arrive_expecting(sizeof(Tile));
  }
#pragma unroll 2
  for (int piece = 0; piece < Tile::kRows / kPieceRows; ++piece) {
    const RowMapPlace at = ptx::from_lane(place, piece);
    if (ptx::elect_one()) {
#pragma unroll
      for (int byte = 0; byte < Tile::kRowBytes; byte += kPanelRowBytes) {
        ptx::tensor_load(tile.address(piece * kPieceRows, byte), map,
                         {byte / Tile::kSize, at.row, at.fine, at.coarse}, filled);
      }
    }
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
