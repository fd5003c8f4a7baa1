#include "cuda/launch/timeline.hpp"

#include <gtest/gtest.h>

#include <algorithm>

#include "cuda/cards.hpp"

namespace tilewise::cuda {
namespace {

using kernels::Side;

constexpr ItemCosts kCosts = {128, 64, 10, 25};

struct Simulated {
  double work = 0;
  double end = 0;
};

// Item by item, as the kernels number them.
Simulated simulate(const kernels::Schedule& schedule, const core::AttentionProblem& problem) {
  Simulated found;
  std::vector<double> free(kH100.multiprocessors);
  for (unsigned item = 0; item < schedule.items(); ++item) {
    kernels::Work work;
    schedule.locate<Side::Keys>(problem, item, kCosts.tile_rows, work);
    const core::TileWalk walk = schedule.split_of(
        work, schedule.walk<Side::Keys>(problem.band, work, kCosts.tile_rows, kCosts.tile_columns));
    const double time = walk.tiles.size() * kCosts.step + kCosts.fixed;
    found.work += time;
    found.end = std::max(found.end, *std::ranges::min_element(free) += time);
  }
  return found;
}

TEST(Timeline, ComesCloseToTakingEveryItemInTurn) {
  for (const int length : {700, 2300, 9000}) {
    for (const int heads : {3, 14, 90}) {
      for (const auto& [right, splits] : {std::pair(core::kMaxLength, 1), {0, 1}, {0, 3}}) {
        SCOPED_TRACE(testing::Message() << length << ' ' << heads << ' ' << right << ' ' << splits);
        core::AttentionProblem problem;
        problem.batch = {1, length, length, {}, {}, {}, {}};
        problem.heads = problem.kv_heads = heads;
        problem.head_dim = 128;
        problem.band.right = right;
        const Grid grid =
            choose_grid(count_items({.splits = splits}, problem, Side::Keys, kCosts.tile_rows),
                        problem, length * 1024, 1, kH100);
        Timeline timeline(kH100.multiprocessors);
        timeline.add_pass(grid, Side::Keys, problem, kCosts);
        const Simulated expected = simulate(grid.schedule, problem);
        EXPECT_NEAR(timeline.end() / expected.end, 1, 0.12);
        if (grid.claims_work) {
          EXPECT_NEAR(work_of(grid, Side::Keys, problem, kCosts) / expected.work, 1, 0.05);
        }
      }
    }
  }
}

}  // namespace
}  // namespace tilewise::cuda
