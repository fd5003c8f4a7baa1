#include "cuda/launch/sm90/forward_times.hpp"

#include <algorithm>
#include <array>
#include <limits>
#include <utility>

#include "cuda/launch/timeline.hpp"

namespace tilewise::cuda::sm90 {
namespace {

using core::i64;
using kernels::sm90::ForwardConfig;

// With one, two and three consumers. More of them hide more of exp2 behind each other's products.
struct Rates {
  double product;          // for each key and column
  double softmax_columns;  // that would take as long as a key's softmax
  double item;
};
constexpr auto kRates =
    std::to_array<Rates>({{0.0342, 63, 940}, {0.0486, 70, 875}, {0.0871, 31, 1455}});

ItemCosts costs_of(const ForwardConfig& config, bool stages_output) {
  constexpr double kStepTime = 200;
  constexpr double kBytes = 60;  // that one multiprocessor can load
  const Rates& rates = kRates.at(config.warpgroups - 1);
  const bool has_third = config.warpgroups == 3;
  const double columns = (config.head_dim + config.value_dim) / 2.0 + rates.softmax_columns;
  // FP8's products are so short that a third consumer is worth more.
  const double product = rates.product * (has_third && config.is_float8() ? 0.94 : 1);
  const int loaded = config.bytes_of(config.tile_columns, config.head_dim) +
                     config.bytes_of(config.tile_columns, config.value_dim);
  const double output = (stages_output ? 3.3 : 6) * config.value_dim * config.warpgroups;
  return {config.tile_rows(), config.tile_columns,
          std::max(product * config.tile_columns * columns + kStepTime, loaded / kBytes),
          rates.item + output + (has_third && config.packs_heads ? 140 : 0)};
}

// Each split writes an FP32 output, which another kernel reads.
double time_to_join(const core::AttentionProblem& problem, int splits) {
  constexpr double kKernelTime = 4000;
  constexpr double kBytes = 1000;
  const double rows = 1.0 * problem.batch.slabs() * problem.batch.q_rows * problem.heads;
  return splits > 1 ? kKernelTime + splits * rows * problem.value_dim * sizeof(float) / kBytes : 0;
}

}  // namespace

TimedKernel with_best_splits(KernelChoice<ForwardConfig> kernel, bool stages_output,
                             const ForwardRequest& request) {
  const core::AttentionProblem& problem = request.problem;
  const ForwardConfig& config = kernel.config;
  const ItemCosts costs = costs_of(config, stages_output && !config.packs_heads);
  const int multiprocessors = request.hardware.multiprocessors;
  const auto time_with = [&](int splits) {
    const Grid grid = forward_grid(request, config.tile_rows(), splits, config.unit_rows());
    Timeline timeline(multiprocessors);
    timeline.add_pass(grid, kernels::Side::Queries, problem, costs);
    // A producer claims its next item early, so the last ones are not dealt out at their best.
    const double unevenness =
        grid.claims_work
            ? work_of(grid, kernels::Side::Queries, problem, costs) / grid.schedule.items() / 10
            : 0;
    return timeline.end() + unevenness + time_to_join(problem, splits);
  };
  const int most = config.paged ? 1
                                : most_splits(request, config.tile_rows(), config.tile_columns,
                                              multiprocessors, 1);
  TimedKernel best = {.kernel = {}, .splits = 1, .time = time_with(1)};
  // Every call plans, so this walks down only for as long as it gains.
  double last = std::numeric_limits<double>::infinity();
  for (int splits = most; splits > 1; splits = splits * 3 / 4) {
    const double time = time_with(splits);
    if (time < best.time) {
      best.splits = splits;
      best.time = time;
    }
    if (time > std::exchange(last, time)) {
      break;
    }
  }
  best.kernel = std::move(kernel);
  return best;
}

}  // namespace tilewise::cuda::sm90
