#include "cuda/launch/timeline.hpp"

#include <algorithm>

namespace tilewise::cuda {
namespace {

using core::ceil_div;
using core::i64;
using kernels::Side;

struct AlikeItems {
  double time;
  i64 count;  // for one head of one sequence
};

// A tile's walk in equal shares, of which the last may be short or empty.
void add_splits(std::vector<AlikeItems>& items, int steps, int splits, i64 tiles, double factor,
                const ItemCosts& costs) {
  const int share = std::max(ceil_div(steps, splits), 1);
  const int whole = steps / share;
  items.push_back({factor * (share * costs.step + costs.fixed), tiles * whole});
  if (const int others = splits - whole; others > 0) {
    items.push_back({factor * (steps % share * costs.step / others + costs.fixed), tiles * others});
  }
}

// In the order in which they are taken. The first and the last tile may be unlike any other, and
// those between are sampled.
std::vector<AlikeItems> items_of_sequence(const Grid& grid, Side side,
                                          const core::AttentionProblem& problem,
                                          const ItemCosts& costs) {
  constexpr double kSavedByAnIdleWarpgroup = 0.2;
  const kernels::Schedule& schedule = grid.schedule;
  const core::Sequence sequence = typical_sequence(problem.batch);
  const int rows = side == Side::Queries ? sequence.queries * schedule.pack : sequence.keys;
  const i64 tiles = ceil_div(rows, costs.tile_rows);
  const int left_out = schedule.rows_left_out(rows, costs.tile_rows);
  const i64 samples = std::min<i64>(tiles, is_uneven(problem) || left_out > 0 ? 9 : 1);
  const auto first_of = [&](i64 sample) {
    return sample == samples ? tiles
           : sample < 2      ? sample
                             : 1 + (sample - 1) * (tiles - 2) / (samples - 2);
  };
  std::vector<AlikeItems> items;
  items.reserve(2 * samples);
  for (i64 sample = 0; sample < samples; ++sample) {
    const i64 rank = (first_of(sample) + first_of(sample + 1) - 1) / 2;
    const i64 tile = side == Side::Keys ? rank : tiles - 1 - rank;
    kernels::Work work = {.sequence = sequence,
                          .walk = {},
                          .first_row = static_cast<int>(tile * costs.tile_rows),
                          .rows = rows};
    schedule.shorten_first_tile(work, costs.tile_rows);
    const core::TileWalk walk =
        side == Side::Keys
            ? schedule.walk<Side::Keys>(problem.band, work, costs.tile_rows, costs.tile_columns)
            : schedule.walk<Side::Queries>(problem.band, work, costs.tile_rows, costs.tile_columns);
    const int idle = tile == 0 ? left_out / tile::kWarpgroupRows : 0;
    // Where items are dealt out in turn, no block gains by a short split.
    const int steps = grid.claims_work ? walk.tiles.size()
                                       : core::round_up<int>(walk.tiles.size(), schedule.splits);
    add_splits(items, steps, schedule.splits, first_of(sample + 1) - first_of(sample),
               1 - kSavedByAnIdleWarpgroup * idle, costs);
  }
  return items;
}

// How many typical sequences a strip stands for.
i64 sequences_in_strip(const core::Batch& batch) {
  return batch.packed() ? ceil_div(batch.q_rows, std::max(typical_sequence(batch).queries, 1)) : 1;
}

}  // namespace

double work_of(const Grid& grid, Side side, const core::AttentionProblem& problem,
               const ItemCosts& costs) {
  double work = 0;
  for (const auto& [time, count] : items_of_sequence(grid, side, problem, costs)) {
    work += time * static_cast<double>(count);
  }
  const i64 all = grid.schedule.strips / grid.schedule.splits * sequences_in_strip(problem.batch);
  return work * static_cast<double>(all);
}

core::Sequence typical_sequence(const core::Batch& batch) {
  const Extent extent = typical_extent(batch);
  const auto stretched = [&](i64 rows, int all_rows) {
    return batch.packed() ? static_cast<int>(std::min<i64>(rows * 3 / 2, all_rows)) : all_rows;
  };
  return {0, stretched(extent.queries, batch.q_rows), 0, stretched(extent.keys, batch.k_rows)};
}

Timeline::Timeline(int workers) : workers_(workers) { free_.emplace(0, workers); }

void Timeline::add_items(double time, i64 count) {
  work_ += time * static_cast<double>(count);
  const i64 rounds = std::max<i64>(count / workers_ - 1, 0);
  whole_rounds_ += time * static_cast<double>(rounds);
  for (count -= rounds * workers_; count > 0;) {
    auto [start, idle] = free_.top();
    // Joining those that are free at nearly the same time keeps the groups few.
    for (free_.pop(); !free_.empty() && free_.top().first - start < time / 32; free_.pop()) {
      const auto [next, more] = free_.top();
      start += (next - start) * static_cast<double>(more) / static_cast<double>(idle + more);
      idle += more;
    }
    const i64 taken = std::min(idle, count);
    if (taken < idle) {
      free_.emplace(start, idle - taken);
    }
    free_.emplace(start + time, taken);
    latest_ = std::max(latest_, start + time);
    count -= taken;
  }
}

void Timeline::add_pass(const Grid& grid, Side side, const core::AttentionProblem& problem,
                        const ItemCosts& costs) {
  const kernels::Schedule& schedule = grid.schedule;
  const i64 sequences = sequences_in_strip(problem.batch);
  const i64 all = schedule.strips / schedule.splits * sequences;
  const i64 section = is_uneven(problem) ? schedule.whole_strips_in_section() * sequences : all;
  const std::vector<AlikeItems> items = items_of_sequence(grid, side, problem, costs);
  // Only the sections of the last few rounds decide how evenly the workers finish.
  const i64 section_items =
      std::max<i64>(i64{schedule.section_strips} * schedule.tiles_per_strip, 1);
  const i64 last_sections = std::clamp<i64>(4 * workers_ / section_items, 2, 10);
  const i64 apart = all > 0 ? std::min((all - 1) / section, last_sections) : 0;
  for (i64 index = 0; index <= apart; ++index) {
    for (const auto& [time, count] : items) {
      add_items(time, count * (index == 0 ? all - apart * section : section));
    }
  }
}

double Timeline::end() const {
  // Idle workers leave power and bandwidth to the others.
  constexpr double kRegained = 0.1;
  return (1 - kRegained) * (whole_rounds_ + latest_) + kRegained * work_ / workers_;
}

}  // namespace tilewise::cuda
