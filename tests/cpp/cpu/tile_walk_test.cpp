// The tile walks against the definition of visibility, on every small case.
#include "core/tile_walk.hpp"

#include <gtest/gtest.h>

#include <functional>
#include <vector>

namespace tilewise::core {
namespace {

struct Case {
  Band band;
  Sequence sequence;
  Range queries;
  int tile_size;

  [[nodiscard]] TileWalk walk() const { return walk_keys(band, sequence, queries, tile_size); }

  [[nodiscard]] int visible_pairs(int tile) const {
    const i64 shift = band.top_left ? 0 : sequence.keys - sequence.queries;
    int pairs = 0;
    for (int query = queries.begin; query < queries.end; ++query) {
      for (i64 key = i64{tile} * tile_size; key < i64{tile + 1} * tile_size; ++key) {
        const i64 ahead = key - query - shift;
        pairs += key < sequence.keys && -ahead <= band.left && ahead <= band.right ? 1 : 0;
      }
    }
    return pairs;
  }
};

std::ostream& operator<<(std::ostream& out, const Case& at) {
  return out << "window " << at.band.left << ", " << at.band.right << ", top left "
             << at.band.top_left << ", " << at.sequence.queries << " x " << at.sequence.keys
             << ", queries " << at.queries.begin << " to " << at.queries.end << ", tile size "
             << at.tile_size;
}

std::vector<Band> bands() {
  std::vector<Band> all;
  for (const int left : {0, 1, 3, 6, kMaxLength}) {
    for (const int right : {0, 1, 4, kMaxLength}) {
      all.push_back({left, right, false});
      all.push_back({left, right, true});
    }
  }
  return all;
}

void for_each_case(const std::function<void(const Case&)>& check) {
  for (const Band& band : bands()) {
    for (const int queries : {1, 2, 5, 9}) {
      for (int keys = 0; keys <= 12 && !testing::Test::HasFailure(); ++keys) {
        for (int begin = 0; begin < queries; ++begin) {
          for (int end = begin + 1; end <= queries; ++end) {
            for (const int tile_size : {1, 3, 4}) {
              check({band, {0, queries, 0, keys}, {begin, end}, tile_size});
            }
          }
        }
      }
    }
  }
}

TEST(TileWalk, VisitsJustTheTilesThatHoldAVisiblePair) {
  for_each_case([](const Case& at) {
    const Range tiles = at.walk().tiles;
    ASSERT_GE(tiles.begin, 0) << at;
    for (int tile = 0; tile <= at.sequence.keys; ++tile) {
      ASSERT_EQ(tiles.contains(tile), at.visible_pairs(tile) > 0) << at << ", tile " << tile;
    }
  });
}

TEST(TileWalk, CallsATileFullJustWhenAllItsPairsAreVisible) {
  for_each_case([](const Case& at) {
    const TileWalk walk = at.walk();
    for (int tile = walk.tiles.begin; tile < walk.tiles.end; ++tile) {
      ASSERT_EQ(walk.partial(tile), at.visible_pairs(tile) < at.queries.size() * at.tile_size)
          << at << ", tile " << tile;
    }
  });
}

TEST(TileWalk, SplitsVisitEachTileOnce) {
  for_each_case([](const Case& at) {
    const TileWalk walk = at.walk();
    for (const int count : {1, 3, 8}) {
      int next = walk.tiles.begin;
      for (int index = 0; index < count; ++index) {
        const TileWalk share = walk.split(index, count);
        for (int tile = share.tiles.begin; tile < share.tiles.end; ++tile) {
          ASSERT_TRUE(tile == next++ && share.partial(tile) == walk.partial(tile)) << at;
        }
      }
      ASSERT_EQ(next - walk.tiles.begin, walk.tiles.size()) << at;
    }
  });
}

// For the tiles of queries that `keys` visit.
void expect_transposed_walk(const Band& band, const Sequence& sequence, Range keys, int tile_size) {
  const TileWalk walk = walk_queries(band, sequence, keys, tile_size);
  ASSERT_GE(walk.tiles.begin, 0);
  for (int tile = 0; tile <= sequence.queries; ++tile) {
    const Case at{
        band, sequence, {tile * tile_size, lesser((tile + 1) * tile_size, sequence.queries)}, 1};
    int pairs = 0;
    for (int key = keys.begin; key < keys.end; ++key) {
      pairs += at.visible_pairs(key);
    }
    ASSERT_EQ(walk.tiles.contains(tile), pairs > 0)
        << at << ", keys " << keys.begin << " to " << keys.end;
    ASSERT_TRUE(pairs == 0 || walk.partial(tile) == (pairs < keys.size() * tile_size))
        << at << ", keys " << keys.begin << " to " << keys.end;
  }
}

TEST(TileWalk, TheTransposedWalkVisitsAndMarksTheRightTiles) {
  for_each_case([](const Case& at) {
    expect_transposed_walk(at.band, {0, at.sequence.keys, 0, at.sequence.queries}, at.queries,
                           at.tile_size);
  });
}

TEST(TileWalk, TheLongestSequenceDoesNotOverflow) {
  const TileWalk walk =
      walk_keys({}, {0, kMaxLength, 0, kMaxLength}, {kMaxLength - 1, kMaxLength}, 128);
  EXPECT_EQ(walk.tiles.begin, 0);
  EXPECT_EQ(walk.tiles.end, 1 << 23);
  EXPECT_FALSE(walk.partial((1 << 23) - 2));
  EXPECT_TRUE(walk.partial((1 << 23) - 1));
}

}  // namespace
}  // namespace tilewise::core
