// The loader that needs no TMA: each row may lie anywhere. A whole warp calls it. A row that does
// not exist is a null pointer, and is zeroed.
#pragma once

#include "cuda/tile/elements.cuh"
#include "cuda/tile/tiles.cuh"

namespace tilewise::tile {

// Starts copying kCount rows, of which lane r has the address of row r. Rows are contiguous runs of
// aligned granules, unless a granule is one element. place(r, byte) says where a byte goes.
template <int kGranule, int kCount, int kRowBytes, Element kType, class Place>
TILEWISE_INLINE void start_copying_rows(const core::Strided& tensor, const void* own_row,
                                        int columns, const Place& place) {
  constexpr int kSize = core::size_of(kType);
  constexpr int kPieces = kRowBytes / kGranule;
  constexpr int kLanesPerRow = kPieces <= 4 ? 4 : kGranule < 16 && kPieces % 32 == 0 ? 32 : 8;
  constexpr int kUnroll = kGranule == 16 ? 8 : 1;

#pragma unroll kUnroll
  for (int first = 0; first < kCount; first += ptx::kWarpThreads / kLanesPerRow) {
    const int row = first + ptx::lane() / kLanesPerRow;
    const auto* source = static_cast<const u8*>(ptx::from_lane(own_row, row));
#pragma unroll
    for (int pass = 0; pass < kPieces; pass += kLanesPerRow) {
      const int byte = (pass + ptx::lane() % kLanesPerRow) * kGranule;
      const bool exists = source != nullptr && byte < columns * kSize;
      if (kPieces % kLanesPerRow != 0 && byte >= kRowBytes) {
        continue;
      }
      if constexpr (kGranule == kSize) {
        using Value = Stored<kType>;
        *reinterpret_cast<Value*>(place(row, byte)) =
            exists ? *reinterpret_cast<const Value*>(source + byte * tensor.column_stride)
                   : Value{0};
      } else {
        ptx::copy_async_or_clear<kGranule>(ptx::shared_address(place(row, byte)), source + byte,
                                           exists);
      }
    }
  }
}

// Each 16 FP8 numbers lie in the first half of the room that they are to fill.
template <class Tile>
TILEWISE_INLINE void widen_in_place(Tile& tile) {
  constexpr int kUnits = Tile::kColumns / kStep;
  __syncwarp();
#pragma unroll 2
  for (int unit = ptx::lane(); unit < Tile::kRows * kUnits; unit += ptx::kWarpThreads) {
    const int row = unit % Tile::kRows;
    const int column = unit / Tile::kRows * kStep;
    const uint4 narrow = *reinterpret_cast<const uint4*>(tile.at(row, column));
    const auto widened = [](u32 first, u32 second) {
      const auto pair = [](u32 bits) {
        return ptx::widen_float8_pair<Tile::kType>(static_cast<u16>(bits));
      };
      return uint4{pair(first), pair(first >> 16), pair(second), pair(second >> 16)};
    };
    *reinterpret_cast<uint4*>(tile.at(row, column)) = widened(narrow.x, narrow.y);
    *reinterpret_cast<uint4*>(tile.at(row, column + 8)) = widened(narrow.z, narrow.w);
  }
}

// Fills a tile with the rows at row_address(r), which hold kSource, and arrives on the barrier.
template <int kGranule, Element kSource, class Tile, class RowAddress>
TILEWISE_INLINE void gather(Tile& tile, const core::Strided& tensor, int columns,
                            const RowAddress& row_address, ptx::Barrier& filled) {
  constexpr bool kWidens = kSource == Element::Float8E4M3;
  constexpr int kBatch = Tile::kRows % 32 == 0 ? 32 : 16;
#pragma unroll 1
  for (int first = 0; first < Tile::kRows; first += kBatch) {
    start_copying_rows<kGranule, kBatch, Tile::kColumns * core::size_of(kSource), kSource>(
        tensor, row_address(first + ptx::lane() % kBatch), columns, [&](int row, int byte) {
          return kWidens ? tile.at(first + row, byte / kStep * kStep) + byte % kStep
                         : tile.at(first + row, byte / 2);
        });
  }
  ptx::wait_for_async_copies();
  if constexpr (kWidens) {
    widen_in_place(tile);
  }
  ptx::fence_async_proxy();
  __syncwarp();
  filled.arrive_as_warp();
}

}  // namespace tilewise::tile
