#include "cuda/launch/backward_times.hpp"

#include <algorithm>

namespace tilewise::cuda {
namespace {

constexpr double kFlops = 4600;  // of one multiprocessor
constexpr int kColumnsToStartAndEnd = 96;

// Most of a packed batch's rows are in its longer sequences.
core::Sequence typical_sequence(const core::Batch& batch) {
  const Extent extent = typical_extent(batch);
  const auto stretched = [&](core::i64 rows, int all_rows) {
    return batch.packed() ? static_cast<int>(std::min<core::i64>(rows * 3 / 2, all_rows))
                          : all_rows;
  };
  return {0, stretched(extent.queries, batch.q_rows), 0, stretched(extent.keys, batch.k_rows)};
}

}  // namespace

double steps_of_usual_item(const BackwardKernel& kernel, const kernels::Schedule& schedule,
                           const core::AttentionProblem& problem) {
  const core::Sequence sequence = typical_sequence(problem.batch);
  const int seen = problem.band.queries(sequence, sequence.keys / 2).size();
  return (seen + kernel.tile_rows() / 2.0) * schedule.head_step / kernel.shape().tile_columns;
}

double pass_time(const BackwardKernel& kernel, const kernels::Schedule& schedule,
                 const core::AttentionProblem& problem, int multiprocessors) {
  const core::Sequence sequence = typical_sequence(problem.batch);
  const int rows = kernel.tile_rows();
  const auto item_time = [&](int key) {
    const int seen = problem.band.queries(sequence, key).size();
    const double columns = std::min<double>(seen + rows / 2.0, sequence.queries);
    return (columns * schedule.head_step + kColumnsToStartAndEnd) * 2 * rows *
           kernel.shape().depth() / kFlops;
  };
  const double usual = item_time(sequence.keys / 2);
  const core::i64 items = schedule.items();
  if (!is_uneven(problem)) {
    return usual * static_cast<double>(core::ceil_div<core::i64>(items, multiprocessors));
  }
  // Blocks finish a part of an item apart.
  const double longest = std::max(usual, item_time(0));
  return std::max(usual * static_cast<double>(items) / multiprocessors + longest / 8, longest);
}

}  // namespace tilewise::cuda
