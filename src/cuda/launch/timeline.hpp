// Foresees how long a persistent grid takes over its items, so that planners can compare choices.
#pragma once

#include <functional>
#include <queue>
#include <utility>
#include <vector>

#include "cuda/launch/planning.hpp"

namespace tilewise::cuda {

// An item's tiles, and its times in nanoseconds.
struct ItemCosts {
  int tile_rows = 0;
  int tile_columns = 0;
  double step = 0;   // for each tile of columns
  double fixed = 0;  // to start and to end
};

// The time of all of a pass's items together. It is much quicker to find than a timeline.
double work_of(const Grid& grid, kernels::Side side, const core::AttentionProblem& problem,
               const ItemCosts& costs);

// Each worker takes the next item as soon as it is free.
class Timeline {
 public:
  explicit Timeline(int workers);

  // A later pass starts as workers leave the one before.
  void add_pass(const Grid& grid, kernels::Side side, const core::AttentionProblem& problem,
                const ItemCosts& costs);

  [[nodiscard]] double end() const;

 private:
  using Group = std::pair<double, core::i64>;  // when some workers are free, and how many

  void add_items(double time, core::i64 count);

  int workers_;
  std::priority_queue<Group, std::vector<Group>, std::greater<>> free_;
  double whole_rounds_ = 0;  // which delay all workers alike, and are not in the groups' times
  double latest_ = 0;
  double work_ = 0;
};

// Most of a packed batch's rows are in its longer sequences, so this is longer than the average.
core::Sequence typical_sequence(const core::Batch& batch);

}  // namespace tilewise::cuda
