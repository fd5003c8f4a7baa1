#include "cuda/tile/layout.hpp"

#include <gtest/gtest.h>

#include <set>

#include "cuda/launch/row_map.hpp"
#include "cuda/tile/row_map_place.hpp"

namespace tilewise::tile {
namespace {

TEST(Layout, TheSwizzleFillsATileAndSpreadsAColumnOverAllBanks) {
  constexpr int kRows = 80;
  constexpr int kColumns = 192;
  std::set<unsigned> offsets;
  for (int column = 0; column < kColumns; ++column) {
    std::set<unsigned> banks;
    for (int row = 0; row < kRows; ++row) {
      offsets.insert(swizzled_offset(kRows, row, 2 * column));
      banks.insert(swizzled_offset(kRows, row, 2 * column) / 16 % 8);
    }
    EXPECT_EQ(banks.size(), 8U);
  }
  EXPECT_EQ(offsets.size(), unsigned{kRows * kColumns});
  EXPECT_EQ(*offsets.rbegin() + 2, unsigned{tile_bytes(kRows, kColumns)});
}

TEST(Layout, AWarpHoldsEachElementOfItsRowsOnce) {
  constexpr int kColumns = 48;
  std::set<std::pair<int, int>> places;
  std::set<int> registers;
  for (int lane = 0; lane < 32; ++lane) {
    for (int index = 0; index < kColumns / 2; ++index) {
      places.emplace(fragment_row(lane, index % 2), fragment_column(lane, index / 2));
      registers.insert(fragment_register(index % 2, index / 2));
    }
  }
  EXPECT_EQ(places.size(), unsigned{kWarpRows * kColumns});
  EXPECT_EQ(*places.rbegin(), std::pair(kWarpRows - 1, kColumns - 1));
  EXPECT_EQ(registers.size(), unsigned{kColumns / 2});
  EXPECT_EQ(*registers.rbegin(), kColumns / 2 - 1);
}

TEST(Layout, ElementsBeforeAColumnAreCounted) {
  constexpr int kColumns = 176;
  for (int lane = 0; lane < 4; ++lane) {
    for (int column = -20; column < kColumns + 20; ++column) {
      int expected = 0;
      for (int element = 0; element < kColumns / 4; ++element) {
        expected += fragment_column(lane, element) < column ? 1 : 0;
      }
      EXPECT_EQ(elements_before(lane, column, kColumns), expected) << lane << " " << column;
    }
  }
}

// Does TMA's arithmetic, which wraps round at 64 bits.
void expect_tile_at(const core::Strided& tensor, int batch, int head, int first, int count) {
  constexpr int kTileRows = 128;
  const cuda::TensorMapShape map = cuda::describe_rows(tensor, 64, kTileRows);
  const int size = core::size_of(tensor.type);
  const RowMapPlace place = RowMapPlace::of(tensor, size, batch, head, first, kTileRows - count);
  EXPECT_EQ(map.address, tensor.data);
  EXPECT_EQ(map.sizes[1] - place.row, static_cast<std::uint64_t>(count));
  EXPECT_LT(static_cast<std::uint64_t>(place.fine), map.sizes[2]);
  EXPECT_LT(static_cast<std::uint64_t>(place.coarse), map.sizes[3]);
  const std::uint64_t offset = place.row * map.stride_bytes[0] + place.fine * map.stride_bytes[1] +
                               place.coarse * map.stride_bytes[2];
  EXPECT_EQ(static_cast<core::i64>(offset), size * tensor.index(batch, head, first));
}

TEST(RowMap, ATileStartsAtItsFirstRowAndEndsAfterItsLast) {
  alignas(16) static char base = 0;
  for (const core::i64 batch_stride : {0LL, 1LL << 20, -(1LL << 20), 1LL << 36}) {
    for (const core::i64 row_stride : {64LL, 4096LL, 1LL << 30}) {
      const core::Strided tensor = {&base, batch_stride,           64, row_stride,
                                    1,     core::Element::BFloat16};
      for (const int count : {0, 1, 77, 128}) {
        expect_tile_at(tensor, 0, 0, 0, count);
        expect_tile_at(tensor, 3, 5, 1000, count);
      }
    }
  }
  expect_tile_at({&base, 512, 64, 0, 1, core::Element::BFloat16}, 2, 1, 0, 1);
  expect_tile_at({&base, 512, 64, 0, 1, core::Element::Float8E4M3}, 2, 1, 0, 1);
  expect_tile_at({&base, 1 << 20, 80, 160, 1, core::Element::Float8E4M3}, 3, 1, 1000, 77);
}

}  // namespace
}  // namespace tilewise::tile
