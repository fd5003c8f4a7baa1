// By brute force: the teams take equal shares, every step is taken once, and the parts of a tile
// lie where its list says, in slots that nothing else uses.
#include "cuda/kernels/shares.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <map>
#include <numeric>
#include <random>
#include <set>
#include <vector>

namespace tilewise::kernels {
namespace {

using core::i64;

constexpr int kStepKeys = 4;

class RandomBatch {
 public:
  explicit RandomBatch(unsigned seed) : random_(seed) {
    const int sequences = draw(1, 12);
    const bool shares_prefix = draw(0, 1) == 0;
    const int prefix_keys = draw(1, 60);
    std::vector<int> members;
    for (int index = 0; index < sequences; ++index) {
      const bool is_member = shares_prefix && draw(0, 1) == 0;
      offsets_.push_back(offsets_.back() + (is_member ? 1 : draw(0, 9)));
      lengths_.push_back((is_member ? prefix_keys + 1 : 0) + draw(0, draw(0, 3) == 0 ? 400 : 20));
      prefixes_.push_back({is_member ? prefix_keys : 0, 0, 0, 0});
      if (is_member) {
        members.push_back(index);
      }
    }
    std::ranges::shuffle(members, random_);
    const auto count = static_cast<int>(members.size());
    for (int place = 0; place < count; ++place) {
      prefixes_[place] = {prefixes_[place][0], members[place], 0, count};
    }
    problem.batch = {sequences, offsets_.back(),      1000, {offsets_.data(), 1},
                     {},        {lengths_.data(), 1}, {}};
    problem.band = {shares_prefix || draw(0, 1) == 0 ? core::kMaxLength : draw(0, 30), 0};
    if (shares_prefix) {
      problem.shared_prefixes.table = {{prefixes_.data(), 1}, core::SharedPrefixes::kColumns, 1};
    }
    schedule = {.route = Route::Shares,
                .takes_prefixes = shares_prefix,
                .teams = draw(1, 40),
                .fewest_steps = draw(1, 3),
                .tile_queries = draw(1, 4),
                .first_slot = 2 * sequences};
    for (int index = 0; index < schedule.jobs(problem.batch); ++index) {
      jobs.push_back(schedule.job(problem, routes, index, kStepKeys));
    }
  }

  [[nodiscard]] i64 total_cost() const {
    return std::accumulate(jobs.begin(), jobs.end(), i64{0},
                           [](i64 sum, const Job& job) { return sum + job.cost(); });
  }

  // Calls visit(team, job's index, part) in the order of the teams.
  template <class Visitor>
  void for_each_part(const Visitor& visit) const {
    for (int team = 0; team < schedule.teams; ++team) {
      i64 start = 0;
      for (std::size_t index = 0; index < jobs.size(); start += jobs[index++].cost()) {
        schedule.for_each_part(jobs[index], start, team, schedule.share(team, total_cost()),
                               problem.batch.sequences,
                               [&](const Part& part) { visit(team, index, part); });
      }
    }
  }

  // The parts of each (job, tile of rows).
  [[nodiscard]] auto parts() const {
    std::map<std::pair<std::size_t, int>, std::vector<Part>> found;
    for_each_part([&](int, std::size_t job, const Part& part) {
      found[{job, part.row_tile}].push_back(part);
    });
    return found;
  }

  core::AttentionProblem problem;
  Routes routes = {.decode_queries = 0, .shares_queries = 7, .prefix_unit = kStepKeys};
  ShareSchedule schedule;
  std::vector<Job> jobs;

 private:
  int draw(int low, int high) { return std::uniform_int_distribution(low, high)(random_); }

  std::mt19937 random_;
  std::vector<int> offsets_ = {0};
  std::vector<int> lengths_;
  std::vector<std::array<int, core::SharedPrefixes::kColumns>> prefixes_;
};

constexpr unsigned kSeeds = 1000;

// None for a sequence with too many queries to be taken in shares.
std::set<int> visible_steps(const core::AttentionProblem& problem, int index) {
  const core::Sequence sequence = problem.batch.sequence(index);
  std::set<int> visible;
  for (int query = 0; query < sequence.queries && sequence.queries <= 7; ++query) {
    const core::Range keys = problem.band.keys(sequence, query);
    for (int key = keys.begin; key < keys.end; ++key) {
      visible.insert(key / kStepKeys);
    }
  }
  return visible;
}

TEST(Shares, TheJobsCoverEachVisibleKeyOnce) {
  for (unsigned seed = 0; seed < kSeeds; ++seed) {
    const RandomBatch batch(seed);
    const core::AttentionProblem& problem = batch.problem;
    std::map<int, std::multiset<int>> steps;
    for (const Job& job : batch.jobs) {
      const int sharers = job.row_tiles == 0 ? 0 : job.is_prefix() ? job.sequence.queries : 1;
      for (int member = 0; member < sharers; ++member) {
        const int sequence =
            job.is_prefix()
                ? problem.shared_prefixes.member(job.first_place + member, problem.batch.sequences)
                : job.batch;
        for (int step = job.walk.tiles.begin; step < job.walk.tiles.end; ++step) {
          steps[sequence].insert(step);
        }
      }
    }
    for (int index = 0; index < problem.batch.sequences; ++index) {
      const std::set<int> visible = visible_steps(problem, index);
      ASSERT_EQ(steps[index], std::multiset(visible.begin(), visible.end())) << seed;
    }
  }
}

TEST(Shares, ThePartsOfATileTakeItsStepsInOrder) {
  for (unsigned seed = 0; seed < kSeeds; ++seed) {
    const RandomBatch batch(seed);
    const auto parts = batch.parts();
    for (std::size_t job = 0; job < batch.jobs.size(); ++job) {
      const core::Range whole = batch.jobs[job].walk.tiles;
      for (int tile = 0; tile < batch.jobs[job].row_tiles; ++tile) {
        int next = whole.begin;
        for (const Part& part : parts.at({job, tile})) {
          ASSERT_EQ(part.walk.tiles.begin, next) << seed;
          ASSERT_EQ(part.is_first, next == whole.begin) << seed;
          next = part.walk.tiles.end;
        }
        ASSERT_EQ(next, whole.end) << seed;
      }
    }
  }
}

TEST(Shares, PartsLieInTheirListedSlotsAndNoSlotIsUsedTwice) {
  for (unsigned seed = 0; seed < kSeeds; ++seed) {
    const RandomBatch batch(seed);
    const ShareSchedule& schedule = batch.schedule;
    std::set<int> used;
    for (const auto& [tile, parts] : batch.parts()) {
      const Job& job = batch.jobs[tile.first];
      const PartSlots listed = parts.front().all;
      if (parts.size() == 1 && !job.is_prefix() && !job.follows_prefix) {
        ASSERT_EQ(parts.front().slot, Part::kFinal) << seed;
        ASSERT_EQ(listed.count, 0) << seed;
        continue;
      }
      ASSERT_EQ(listed.count, std::ssize(parts)) << seed;
      const int queries = std::min(job.sequence.queries - tile.second * schedule.tile_queries,
                                   schedule.tile_queries);
      for (int part = 0; part < listed.count; ++part) {
        ASSERT_EQ(parts[part].slot, listed.of(part)) << seed;
        ASSERT_LE(parts[part].slot + queries, schedule.first_slot + schedule.slots()) << seed;
        for (int query = 0; query < queries; ++query) {
          ASSERT_TRUE(used.insert(parts[part].slot + query).second) << seed;
        }
      }
    }
  }
}

TEST(Shares, NoTeamTakesMoreThanItsShare) {
  for (unsigned seed = 0; seed < kSeeds; ++seed) {
    const RandomBatch batch(seed);
    std::vector<i64> steps(batch.schedule.teams);
    batch.for_each_part(
        [&](int team, std::size_t, const Part& part) { steps[team] += part.walk.tiles.size(); });
    ASSERT_LE(std::ranges::max(steps), std::max<i64>(batch.total_cost() / batch.schedule.teams + 1,
                                                     batch.schedule.fewest_steps))
        << seed;
  }
}

TEST(Shares, NoTeamCrossesBetweenEqualSequencesThatTheTeamsDivide) {
  const ShareSchedule schedule = {.teams = 60};
  for (const int sequences : {2, 5, 12}) {
    for (const i64 cost : {i64{31}, i64{65}, i64{1} << 50}) {
      for (int team = 0; team < schedule.teams; ++team) {
        const Share share = schedule.share(team, sequences * cost);
        ASSERT_EQ(share.begin / cost, (share.end - 1) / cost) << sequences << " x " << cost;
      }
    }
  }
}

}  // namespace
}  // namespace tilewise::kernels
