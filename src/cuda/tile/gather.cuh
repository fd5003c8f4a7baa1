// The loader that needs no TMA: each row may lie anywhere. A whole warp calls it. A row that does
// not exist is a null pointer, and is zeroed.
#pragma once

#include "cuda/tile/elements.cuh"
#include "cuda/tile/tiles.cuh"

namespace tilewise::tile {

// Starts copying the granule at `byte` of a row, or zeroes its place. Rows are contiguous runs of
// aligned granules, unless a granule is one element.
template <int kGranule, Element kType>
TILEWISE_INLINE void start_copying_granule(u8* place, const core::Strided& tensor, const void* row,
                                           int byte, bool exists) {
  const auto* source = static_cast<const u8*>(row);
  if constexpr (kGranule == core::size_of(kType)) {
    using Value = Stored<kType>;
    *reinterpret_cast<Value*>(place) =
        exists ? *reinterpret_cast<const Value*>(source + byte * tensor.column_stride) : Value{0};
  } else {
    ptx::copy_async_or_clear<kGranule>(ptx::shared_address(place), source + byte, exists);
  }
}

// Starts copying kCount rows, of which lane r has the address of row r. place(r, byte) says where
// a byte goes.
template <int kGranule, int kCount, int kRowBytes, Element kType, class Place>
TILEWISE_INLINE void start_copying_rows(const core::Strided& tensor, const void* own_row,
                                        int columns, const Place& place) {
  constexpr int kPieces = kRowBytes / kGranule;
  constexpr int kLanesPerRow = kPieces <= 4 ? 4 : kGranule < 16 && kPieces % 32 == 0 ? 32 : 8;
  constexpr int kUnroll = kGranule == 16 ? 8 : 1;
  const auto lane = static_cast<int>(ptx::fresh_lane());

#pragma unroll kUnroll
  for (int first = 0; first < kCount; first += ptx::kWarpThreads / kLanesPerRow) {
    const int row = first + lane / kLanesPerRow;
    const void* source = ptx::from_lane(own_row, row);
#pragma unroll
    for (int pass = 0; pass < kPieces; pass += kLanesPerRow) {
      const int byte = (pass + lane % kLanesPerRow) * kGranule;
      if (kPieces % kLanesPerRow == 0 || byte < kRowBytes) {
        start_copying_granule<kGranule, kType>(
            place(row, byte), tensor, source, byte,
            source != nullptr && byte < columns * core::size_of(kType));
      }
    }
  }
}

// Where a byte of a row of kSource goes. If that is FP8 and the tile is not, each 16 numbers wait
// in the first half of the room that they are to fill.
template <Element kSource, class Tile>
TILEWISE_INLINE u8* landing_place(Tile& tile, u32 row, u32 byte) {
  return tile.at(row, kSource == Tile::kType ? byte : byte + byte / 16 * 16);
}

template <class Tile>
TILEWISE_INLINE void widen_sixteen(Tile& tile, int row, int unit) {
  auto* first = reinterpret_cast<uint4*>(tile.at(row, unit * 32));
  auto* second = reinterpret_cast<uint4*>(tile.at(row, unit * 32 + 16));
  const uint4 narrow = *first;
  const auto pair = [](u32 bits) {
    return ptx::widen_float8_pair<Tile::kType>(static_cast<u16>(bits));
  };
  *first = {pair(narrow.x), pair(narrow.x >> 16), pair(narrow.y), pair(narrow.y >> 16)};
  *second = {pair(narrow.z), pair(narrow.z >> 16), pair(narrow.w), pair(narrow.w >> 16)};
}

// Fills a tile with the rows at row_address(r), which hold kSource, and arrives on the barrier.
template <int kGranule, Element kSource, class Tile, class RowAddress>
TILEWISE_INLINE void gather(Tile& tile, const core::Strided& tensor, int columns,
                            const RowAddress& row_address, ptx::Barrier& filled) {
  constexpr int kBatch = Tile::kRows % 32 == 0 ? 32 : 16;
#pragma unroll 1
  for (int first = 0; first < Tile::kRows; first += kBatch) {
    start_copying_rows<kGranule, kBatch, Tile::kColumns * core::size_of(kSource), kSource>(
        tensor, row_address(first + ptx::lane() % kBatch), columns,
        [&](int row, int byte) { return landing_place<kSource>(tile, first + row, byte); });
  }
  ptx::wait_for_async_copies();
  if constexpr (kSource != Tile::kType) {
    __syncwarp();
#pragma unroll 2
    for (int unit = ptx::lane(); unit < Tile::kRows * Tile::kColumns / 16;
         unit += ptx::kWarpThreads) {
      widen_sixteen(tile, unit % Tile::kRows, unit / Tile::kRows);
    }
  }
  ptx::fence_async_proxy();
  __syncwarp();
  filled.arrive_as_warp();
}

}  // namespace tilewise::tile
