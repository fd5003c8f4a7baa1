#include "cuda/launch/backward_grids.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>

#include "cuda/launch/backward_times.hpp"

namespace tilewise::cuda {
namespace {

using core::i64;

// So many rounds of items end evenly enough.
constexpr int kManyRounds = 8;

kernels::Schedule key_items(const BackwardKernel& kernel, const KeyCuts& cuts,
                            const core::AttentionProblem& problem) {
  return count_items({.head_step = problem.group_size() / cuts.group_parts, .splits = cuts.splits},
                     problem, kernels::Side::Keys, kernel.tile_rows());
}

// All its items cost the same, and neighbours meet the same queries.
bool has_narrow_window(const core::AttentionProblem& problem) {
  return !problem.batch.packed() &&
         4 * (i64{problem.band.left} + problem.band.right) < problem.batch.k_rows;
}

// An item that follows the keys before it too closely waits for them, and one that is too late
// finds their sums gone from L2. So strips are interleaved until it starts a few steps after.
int sections_for_order(const BackwardKernel& kernel, const kernels::Schedule& schedule,
                       const core::AttentionProblem& problem, int multiprocessors) {
  const double steps_apart = usual_keys_seen(problem) <= kFewKeys ? 2 : 3;
  const double strips =
      steps_apart * multiprocessors / steps_of_usual_item(kernel, schedule, problem);
  return static_cast<int>(std::clamp(std::ceil(strips), 1.0, std::max(1.0 * schedule.strips, 1.0)));
}

}  // namespace

i64 usual_keys_seen(const core::AttentionProblem& problem) {
  // Most of a packed batch's rows are in its longer sequences.
  const i64 keys = typical_extent(problem.batch).keys * (problem.batch.packed() ? 2 : 1);
  return problem.band.right == 0 ? keys / 2 : keys;
}

std::vector<KeyCuts> cuts_to_try(const BackwardKernel& kernel, bool may_split,
                                 const core::AttentionProblem& problem, const Hardware& hardware,
                                 const problem::Overrides& forced) {
  constexpr double kMostShareBytes = 512 << 20;
  constexpr int kMostSplits = 8;
  const int group = problem.group_size();
  const std::optional<int> forced_parts = forced.find("group_parts");
  const std::optional<int> forced_splits = forced.find("query_splits");
  if (forced_parts || forced_splits) {
    return {{std::gcd(group, std::max(forced_parts.value_or(1), 1)),
             may_split ? std::clamp(forced_splits.value_or(1), 1, 1024) : 1}};
  }
  const i64 items = key_items(kernel, {}, problem).items();
  // A causal group gains by splits even then.
  const int rounds = kManyRounds * (problem.band.right == 0 && group > 1 ? 2 : 1);
  const i64 enough = i64{rounds} * hardware.multiprocessors / blocks_per_item(kernel);
  const i64 query_tiles =
      core::ceil_div<i64>(typical_extent(problem.batch).queries, kernel.shape().tile_columns);
  const i64 most_splits = may_split ? std::min<i64>(query_tiles / 2, kMostSplits) : 1;

  std::vector<KeyCuts> all(1);
  for (int parts = 1; parts <= std::min(group, hardware.multiprocessors); ++parts) {
    for (KeyCuts cuts = {parts, parts == 1 ? 2 : 1};
         group % parts == 0 && bytes_of_shares(cuts, problem) <= kMostShareBytes &&
         (cuts.splits == 1 || (cuts.splits <= most_splits && items * cuts.shares() <= enough));
         ++cuts.splits) {
      all.push_back(cuts);
    }
  }
  std::ranges::sort(all, {},
                    [](const KeyCuts& cuts) { return std::pair(cuts.shares(), cuts.splits); });
  // Parts of a group are more even than as many splits.
  all.erase(std::ranges::unique(all, {}, &KeyCuts::shares).begin(), all.end());
  return all;
}

Grid key_grid(const BackwardKernel& kernel, const KeyCuts& cuts,
              const core::AttentionProblem& problem, const Hardware& hardware,
              const problem::Overrides& forced) {
  Hardware workers = hardware;
  workers.multiprocessors /= blocks_per_item(kernel);
  const kernels::Schedule items = key_items(kernel, cuts, problem);
  // Items keep in step and need only one head in L2, unless a causal mask makes them drift apart.
  const int heads = problem.band.right == 0 && !has_narrow_window(problem)
                        ? std::min<int>(items.head_step, 4)
                        : 1;
  Grid grid = choose_grid(
      items, problem,
      heads * typical_extent(problem.batch).queries * streamed_bytes(kernel.shape()), 1, workers);
  grid.blocks *= blocks_per_item(kernel);
  kernels::Schedule& schedule = grid.schedule;
  if (is_ordered(kernel)) {
    schedule.section_strips =
        sections_for_order(kernel, schedule, problem, hardware.multiprocessors);
    grid.blocks = std::min<unsigned>(
        grid.blocks, std::max(forced.find("blocks").value_or(hardware.multiprocessors), 1));
    grid.claims_work = true;
  } else if (schedule.inner_batches == 1 && has_narrow_window(problem)) {
    schedule.section_strips = schedule.splits;
  }
  return grid;
}

Grid query_grid(const BackwardKernel& kernel, const BackwardChoice& choice,
                const core::BackwardProblem& problem, const Hardware& hardware) {
  const core::AttentionProblem& forward = problem.forward;
  kernels::Schedule schedule;
  for_each_part_gradient(problem, [&](const auto&, const core::Strided& destination,
                                      std::size_t index) {
    if (problem.deterministic && choice.part_gradients[index].path == tile::GradientPath::Add) {
      schedule.serial_batches =
          sums_over_batches(destination, forward.batch) ? forward.batch.sequences : 1;
      schedule.head_step = schedule.serial_heads = destination.head_stride == 0 ? forward.heads : 1;
    }
  });
  return choose_grid(count_items(schedule, forward, kernels::Side::Queries, kernel.tile_rows()),
                     forward, typical_extent(forward.batch).keys * streamed_bytes(kernel.shape()),
                     forward.group_size(), hardware);
}

bool widen_sections(BackwardChoice& choice, const core::AttentionProblem& problem,
                    const Hardware& hardware) {
  bool widened = false;
  for (auto& [kernel, grid] : choice.passes) {
    kernels::Schedule& schedule = grid.schedule;
    const i64 bytes = typical_extent(problem.batch).queries * streamed_bytes(kernel.shape()) *
                      schedule.whole_strips_in_section();
    if (kernel.shape().key_major && is_uneven(problem) && grid.claims_work && !is_ordered(kernel) &&
        !has_narrow_window(problem) && schedule.section_strips < schedule.strips &&
        bytes < hardware.l2_bytes * (schedule.items() < kManyRounds * grid.blocks ? 4 : 1) / 6) {
      schedule.section_strips = std::min(2 * schedule.section_strips, schedule.strips);
      widened = true;
    }
  }
  return widened;
}

}  // namespace tilewise::cuda
