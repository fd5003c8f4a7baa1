#include "cuda/kernels/tile_lists.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <random>

#include "cuda/launch/planning.hpp"

namespace tilewise::kernels {
namespace {

constexpr int kHeads = 4;
constexpr int kQueries = 210;
constexpr int kKeys = 300;

class Listing : public testing::Test {
 protected:
  Listing() {
    std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): the test must repeat
    for (core::u8& block : blocks) {
      block = static_cast<core::u8>(random() % 8 == 0);
    }
    std::fill_n(blocks.begin(), 2 * 5 * 10, 1);
    core::AttentionProblem& problem = parameters.problem;
    problem.batch = {1, kQueries, kKeys, {}, {}, {}, {}};
    problem.heads = kHeads;
    problem.kv_heads = 2;
    problem.band.right = 0;
    problem.blocks = {{blocks.data(), 0, 5 * 10, 10, 1}, {}, 48, 32, 5, 10};
  }

  // Whether any of a tile's scores lies in a listed block, and whether any does not.
  template <Side kSide>
  [[nodiscard]] std::array<bool, 2> look_at(const Work& work, int tile) const {
    const Schedule& schedule = parameters.schedule;
    const bool key_major = kSide == Side::Keys;
    std::array<bool, 2> found = {};
    for (int row = work.first_row; row < std::min(work.first_row + 64, work.rows); ++row) {
      for (int column = tile * 32; column < std::min(tile * 32 + 32, key_major ? kQueries : kKeys);
           ++column) {
        for (int head = work.head; head < work.head + schedule.head_step; ++head) {
          const int query = key_major ? column : row / schedule.pack;
          const int key = key_major ? row : column;
          found.at(blocks.at((head * 5 + query / 48) * 10 + key / 32) != 0 ? 0 : 1) = true;
        }
      }
    }
    return found;
  }

  template <Side kSide>
  void expect_every_entry_is_right(Schedule schedule) {
    parameters.schedule = cuda::count_items(schedule, parameters.problem, kSide, 64);
    std::array<int, 3> kinds = {};
    for (core::u32 item = 0; item < parameters.schedule.items(); ++item) {
      Work work;
      ASSERT_TRUE(parameters.schedule.locate<kSide>(parameters.problem, item, 64, work));
      const core::TileWalk walk = parameters.band_walk<kSide>(work);
      for (int tile = walk.tiles.begin; tile < walk.tiles.end; ++tile) {
        const auto [listed, unlisted] = look_at<kSide>(work, tile);
        const int bits = int{walk.partial(tile)} << kIsPartial | int{unlisted} << kIsMixed;
        EXPECT_EQ(parameters.entry_for<kSide>(work, walk, tile),
                  listed ? tile << kEntryBits | bits : -1);
        ++kinds.at(!listed ? 0 : unlisted ? 1 : 2);
      }
    }
    EXPECT_GT(std::ranges::min(kinds), 0);
  }

  std::array<core::u8, std::size_t{kHeads}* 5 * 10> blocks = {};
  ListParameters parameters = {
      .problem = {}, .schedule = {}, .lists = {}, .tile_rows = 64, .tile_columns = 32};
};

TEST_F(Listing, QueryMajor) { expect_every_entry_is_right<Side::Queries>({.splits = 3}); }

TEST_F(Listing, PackedHeads) {
  expect_every_entry_is_right<Side::Queries>({.head_step = 2, .pack = 2});
}

TEST_F(Listing, KeyMajor) { expect_every_entry_is_right<Side::Keys>({.head_step = 2}); }

TEST(TileLists, AGlobalRowGoesFirstAndNoCausalOneDoes) {
  EXPECT_TRUE(goes_first(64, 64, 64 + 63 * 4));
  EXPECT_FALSE(goes_first(4, 64, 64 + 63 * 4));
  EXPECT_FALSE(goes_first(64, 64, 64 * 65 / 2));
}

}  // namespace
}  // namespace tilewise::kernels
