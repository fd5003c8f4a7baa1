// By brute force: over all items, every row is written once and every visible pair visited once.
#include "cuda/kernels/schedule.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <limits>
#include <map>
#include <random>
#include <set>
#include <tuple>
#include <utility>
#include <vector>

#include "cuda/kernels/backward_parameters.hpp"
#include "cuda/launch/planning.hpp"

namespace tilewise::kernels {
namespace {

constexpr int kTileRows = 8;
constexpr int kTileColumns = 4;

// (sequence, head, query, key); the last is -1 for a row by itself.
using Counts = std::map<std::tuple<int, int, int, int>, int>;

class RandomProblem {
 public:
  explicit RandomProblem(unsigned seed) : random_(seed) {
    const int sequences = draw(1, 4);
    problem.kv_heads = draw(1, 2);
    problem.heads = problem.kv_heads * draw(1, 3);
    problem.band = {draw(0, 1) == 0 ? core::kMaxLength : draw(0, 9),
                    draw(0, 1) == 0 ? core::kMaxLength : draw(0, 3), draw(0, 1) == 0};
    problem.batch = {sequences, draw(1, 20), draw(0, 20), {}, {}, {}, {}};
    for (int index = 0; index < sequences; ++index) {
      q_offsets_.push_back(q_offsets_.back() + draw(0, 20));
      k_offsets_.push_back(k_offsets_.back() + draw(0, 20));
      key_lengths_.push_back(draw(0, 20));
    }
    if (draw(0, 1) == 0) {
      problem.batch = {sequences,
                       q_offsets_.back() + draw(1, 9),
                       k_offsets_.back() + draw(0, 9),
                       {q_offsets_.data(), 1},
                       {k_offsets_.data(), 1},
                       {},
                       {}};
    }
    if (draw(0, 1) == 0) {
      problem.batch.key_lengths = {key_lengths_.data(), 1};
    }
  }

  int draw(int low, int high) { return std::uniform_int_distribution(low, high)(random_); }

  [[nodiscard]] bool is_visible(const core::Sequence& sequence, int query, int key) const {
    const core::Band& band = problem.band;
    const int distance = key - query - (band.top_left ? 0 : sequence.keys - sequence.queries);
    return query < sequence.queries && key < sequence.keys && -band.left <= distance &&
           distance <= band.right;
  }

  [[nodiscard]] Counts visible_pairs() const {
    Counts pairs;
    for (int index = 0; index < problem.batch.sequences * problem.heads; ++index) {
      const core::Sequence sequence = problem.batch.sequence(index / problem.heads);
      for (int pair = 0; pair < sequence.queries * sequence.keys; ++pair) {
        if (is_visible(sequence, pair / sequence.keys, pair % sequence.keys)) {
          pairs[{index / problem.heads, index % problem.heads, pair / sequence.keys,
                 pair % sequence.keys}] = 1;
        }
      }
    }
    return pairs;
  }

  core::AttentionProblem problem;

 private:
  std::mt19937 random_;
  std::vector<int> q_offsets_ = {0};
  std::vector<int> k_offsets_ = {0};
  std::vector<int> key_lengths_;
};

struct Tally {
  Counts rows;
  Counts pairs;
};

template <Side kSide>
void visit_row(const RandomProblem& random, const Work& work, int head, int index, Tally& tally) {
  const bool of_queries = kSide == Side::Queries;
  const int start = of_queries ? work.sequence.q_start : work.sequence.k_start;
  ++tally.rows[{random.problem.batch.packed() ? 0 : work.batch, head, start + index, -1}];
  for (int column = work.walk.tiles.begin * kTileColumns;
       column < work.walk.tiles.end * kTileColumns; ++column) {
    const int query = of_queries ? index : column;
    const int key = of_queries ? column : index;
    // A full tile is not masked, so all of it counts, rightly or not.
    if (!work.walk.partial(column / kTileColumns) || random.is_visible(work.sequence, query, key)) {
      ++tally.pairs[{work.batch, head, query, key}];
    }
  }
}

template <Side kSide>
void expect_exact_cover(RandomProblem& random, Schedule schedule) {
  const core::AttentionProblem& problem = random.problem;
  schedule = cuda::count_items(schedule, problem, kSide, kTileRows);
  schedule.section_strips = random.draw(1, static_cast<int>(schedule.strips));
  if (schedule.serial_batches == 1 && random.draw(0, 1) == 0) {
    schedule.inner_batches = problem.batch.slabs();
  }
  const unsigned turns = schedule.serial_batches * schedule.serial_heads;
  const int members = kSide == Side::Keys ? int{schedule.head_step} : 1;

  Tally tally;
  for (unsigned step = 0; step < schedule.items() * turns; ++step) {
    Work work;
    if (!schedule.locate<kSide>(problem, step / turns, kTileRows, work, step % turns)) {
      continue;
    }
    work.walk =
        schedule.split_of(work, schedule.walk<kSide>(problem.band, work, kTileRows, kTileColumns));
    for (int row = work.first_row; row < std::min(work.first_row + kTileRows, work.rows); ++row) {
      for (int member = 0; member < members; ++member) {
        visit_row<kSide>(random, work, work.head + member + row % schedule.pack,
                         row / schedule.pack, tally);
      }
    }
  }

  const core::Batch& batch = problem.batch;
  const int rows = (batch.packed() ? 1 : batch.sequences) * problem.heads *
                   (kSide == Side::Queries ? batch.q_rows : batch.k_rows);
  EXPECT_EQ(std::ssize(tally.rows), rows);
  EXPECT_TRUE(std::ranges::all_of(tally.rows,
                                  [&](const auto& row) { return row.second == schedule.splits; }));
  EXPECT_TRUE(tally.pairs == random.visible_pairs());
}

class ScheduleTest : public testing::Test {
 protected:
  template <class Check>
  static void for_many_problems(const Check& check) {
    for (unsigned seed = 0; seed < 150; ++seed) {
      SCOPED_TRACE(seed);
      RandomProblem random(seed);
      check(random, random.problem);
    }
  }
};

TEST_F(ScheduleTest, QueryTilesWithPackedHeadsAndSplits) {
  for_many_problems([](RandomProblem& random, const core::AttentionProblem& problem) {
    const int pack = random.draw(0, 1) == 0 ? 1 : problem.group_size();
    expect_exact_cover<Side::Queries>(random, {.head_step = pack,
                                               .pack = pack,
                                               .splits = random.draw(1, 3),
                                               .unit_rows = 2 * random.draw(0, 1)});
  });
}

TEST_F(ScheduleTest, QueryTilesTakenInTurn) {
  for_many_problems([](RandomProblem& random, const core::AttentionProblem& problem) {
    const int heads = random.draw(0, 1) == 0 ? 1 : problem.heads;
    const int batches =
        problem.batch.packed() || random.draw(0, 1) == 0 ? 1 : problem.batch.sequences;
    expect_exact_cover<Side::Queries>(
        random, {.head_step = heads, .serial_batches = batches, .serial_heads = heads});
  });
}

TEST_F(ScheduleTest, KeyTiles) {
  for_many_problems([](RandomProblem& random, const core::AttentionProblem& problem) {
    expect_exact_cover<Side::Keys>(
        random, {.head_step = problem.group_size(), .splits = random.draw(1, 3)});
  });
}

TEST(Divisor, GivesWhatDivisionGives) {
  constexpr int kMost = std::numeric_limits<int>::max();
  for (const int value : {1, 2, 3, 7, 64, 65, 641, 65535, (1 << 30) - 1, (1 << 30) + 1, kMost}) {
    const int last_multiple = kMost / value * value;
    for (const int dividend : {0, 1, value - 1, value, last_multiple - 1, last_multiple, kMost}) {
      EXPECT_EQ(dividend / core::Divisor(value), dividend / value);
      EXPECT_EQ(dividend % core::Divisor(value), dividend % value);
    }
  }
}

// What an ordered pass relies on: the tiles of keys that meet a tile of queries are neighbours, and
// each is taken after the one before it, whose flag comes just before its own.
TEST_F(ScheduleTest, KeyTilesCanAddToDqInOrder) {
  for_many_problems([](RandomProblem& random, const core::AttentionProblem& problem) {
    Schedule schedule = cuda::count_items({}, problem, Side::Keys, kTileRows);
    schedule.section_strips = random.draw(1, static_cast<int>(schedule.strips));
    std::map<std::tuple<int, int, int>, core::u32> last_flags;  // by sequence, head and tile
    for (unsigned item = 0; item < schedule.items(); ++item) {
      Work work;
      if (!schedule.locate<Side::Keys>(problem, item, kTileRows, work)) {
        continue;
      }
      const auto tiles_at = [&](int first_row) {
        Work moved = work;
        moved.first_row = first_row;
        return schedule.walk<Side::Keys>(problem.band, moved, kTileRows, kTileColumns).tiles;
      };
      const core::u32 flag = schedule.tile_number<Side::Keys>(item);
      const core::Range own = tiles_at(work.first_row);
      const int end_before = work.first_row > 0 ? tiles_at(work.first_row - kTileRows).end : 0;
      for (int tile = own.begin; tile < own.end; ++tile) {
        const auto [last, is_first] =
            last_flags.try_emplace({work.place, work.head, tile}, flag - 1);
        EXPECT_EQ(is_first, tile >= end_before);
        EXPECT_EQ(std::exchange(last->second, flag), flag - 1);
      }
    }
  });
}

// The items of a schedule that stand for rows, by their flags.
template <Side kSide>
std::map<core::i64, Work> flagged_work(const Schedule& schedule,
                                       const core::AttentionProblem& problem, int rows,
                                       int columns) {
  std::map<core::i64, Work> flagged;
  std::multiset<core::u32> numbers;
  for (unsigned item = 0; item < schedule.items(); ++item) {
    numbers.insert(schedule.tile_number<kSide>(item));
    if (Work work; schedule.locate<kSide>(problem, item, rows, work)) {
      work.walk = schedule.walk<kSide>(problem.band, work, rows, columns);
      flagged[schedule.tile_number<kSide>(item)] = work;
    }
  }
  for (unsigned number = 0; number < schedule.items() / schedule.splits; ++number) {
    EXPECT_EQ(static_cast<int>(numbers.count(number)), schedule.splits);
  }
  return flagged;
}

// A wrong flag would be a race, or a wait without end.
TEST_F(ScheduleTest, ARelayWaitsForTheTilesThatItMeets) {
  for_many_problems([](RandomProblem& random, const core::AttentionProblem& problem) {
    const int item_heads = random.draw(0, 1) == 0 ? 1 : problem.group_size();
    Schedule keys = cuda::count_items({.head_step = item_heads, .splits = random.draw(1, 3)},
                                      problem, Side::Keys, kTileRows);
    Schedule queries =
        cuda::count_items({.follows_keys = true}, problem, Side::Queries, kTileColumns);
    keys.section_strips = random.draw(1, static_cast<int>(keys.strips));
    queries.section_strips = keys.whole_strips_in_section() * item_heads;
    const auto adding = flagged_work<Side::Keys>(keys, problem, kTileRows, kTileColumns);
    const auto prepared = flagged_work<Side::Queries>(queries, problem, kTileColumns, kTileRows);

    const QueryTiles tiles = {.rows = kTileColumns,
                              .per_strip = static_cast<core::u32>(queries.tiles_per_strip)};
    for (const auto& [flag, work] : adding) {
      for (int head = work.head; head < work.head + item_heads; ++head) {
        for (int tile = work.walk.tiles.begin; tile < work.walk.tiles.end; ++tile) {
          const Work& met = prepared.at(tiles.first_of(problem, work, head) + tile);
          EXPECT_EQ(std::tuple(met.place, met.head, met.first_row),
                    std::tuple(work.place, head, tile * kTileColumns));
        }
      }
    }
    const Relay relay = {.key_tiles_per_strip = static_cast<core::u32>(keys.tiles_per_strip),
                         .item_heads = item_heads,
                         .key_tile_rows = kTileRows};
    for (const auto& [flag, work] : prepared) {
      for (int tile = work.walk.tiles.begin; tile < work.walk.tiles.end; ++tile) {
        const Work& met = adding.at(relay.first_added(problem, work) + tile);
        EXPECT_EQ(std::tuple(met.place, met.head / item_heads, met.first_row),
                  std::tuple(work.place, work.head / item_heads, tile * kTileRows));
      }
    }
  });
}

}  // namespace
}  // namespace tilewise::kernels
