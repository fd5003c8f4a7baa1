#include "cuda/launch/backward_times.hpp"

#include <algorithm>
#include <cmath>

#include "cuda/launch/timeline.hpp"

namespace tilewise::cuda {
namespace {

// What the whole GPU moves in a nanosecond.
constexpr double kBytes = 2500;

// The depth that products would need to take as long as the rest of a step.
int depth_of_other_work(const BackwardKernel& kernel) {
  const kernels::BackwardShape& shape = kernel.shape();
  if (kernel.on_hopper() != nullptr && kernel.on_hopper()->is_paired) {
    return shape.adds_dq ? 430 : 200;
  }
  return shape.adds_dq ? 225 : 145;
}

ItemCosts costs_of(const BackwardPass& pass) {
  constexpr double kFlops = 7300;  // of one multiprocessor
  const kernels::BackwardShape& shape = pass.kernel.shape();
  const double column = 2.0 * pass.kernel.tile_rows() *
                        (shape.depth() + depth_of_other_work(pass.kernel)) / kFlops /
                        blocks_per_item(pass.kernel);
  const int heads = shape.key_major ? int{pass.grid.schedule.head_step} : 1;
  const int columns_to_start_and_end = shape.adds_dq ? 145 : 205;
  return {pass.kernel.tile_rows(), shape.tile_columns, column * shape.tile_columns * heads,
          column * columns_to_start_and_end};
}

// Items of unequal length drift apart, and L2 must then hold all the heads of a section.
double slowdown_by_misses(const BackwardPass& pass, const core::AttentionProblem& problem,
                          const Hardware& hardware) {
  const kernels::BackwardShape& shape = pass.kernel.shape();
  const kernels::Schedule& schedule = pass.grid.schedule;
  if (!shape.key_major || shape.listed || problem.band.right != 0 || is_ordered(pass.kernel) ||
      !pass.grid.claims_work) {
    return 1;
  }
  const double queries = std::min(typical_sequence(problem.batch).queries, problem.band.left);
  const double strips = schedule.whole_strips_in_section();
  const double bytes =
      queries * static_cast<double>(streamed_bytes(shape)) * schedule.head_step * strips;
  const double beyond_l2 = std::max(1 - 1.25 * static_cast<double>(hardware.l2_bytes) / bytes, 0.0);
  // The many items of few strips still find much that their neighbours have just loaded, and more
  // so if they are split.
  const double alone = std::pow(strips / (strips + 2.5), schedule.splits > 1 ? 1.6 : 1);
  return 1 + (shape.adds_dq ? 0.8 : 0.15) * beyond_l2 * alone;
}

// Each tile of keys starts after the one before it, and passes its delays on.
double time_lost_to_order(const BackwardPass& pass, const core::AttentionProblem& problem,
                          const Hardware& hardware, double unordered_time) {
  const int tiles = core::ceil_div(typical_sequence(problem.batch).keys, pass.kernel.tile_rows());
  if (!is_ordered(pass.kernel) || tiles <= 1) {
    return 0;
  }
  const int in_line = std::min(tiles, hardware.multiprocessors / pass.grid.schedule.section_strips);
  return 0.2 * unordered_time + std::max(in_line - 1, 0) * (problem.band.right == 0 ? 500 : 5000);
}

// Preparing them, and finishing dQ.
double time_for_queries(const BackwardChoice& choice, const core::AttentionProblem& problem,
                        bool is_relayed) {
  const double queries = 1.0 * problem.batch.slabs() * problem.batch.q_rows * problem.heads;
  const bool moves_sums = choice.dq_slices > 0 && !choice.adds_in_order();
  const double bytes = 5 * problem.value_dim + (moves_sums ? 10 * problem.head_dim : 0);
  const double not_hidden = !is_relayed ? 1 : is_uneven(problem) ? 0.95 : 0.65;
  return queries * bytes * not_hidden / kBytes;
}

double time_for_shares(const KeyCuts& cuts, const core::AttentionProblem& problem) {
  constexpr double kTimeToStart = 1000;
  return cuts.shares() > 1 ? kTimeToStart + bytes_of_shares(cuts, problem) / kBytes : 0;
}

}  // namespace

core::i64 streamed_bytes(const kernels::BackwardShape& shape) {
  return core::size_of(shape.type) * (shape.head_dim + shape.value_dim) +
         (shape.adds_dq ? shape.kFloatBytes * shape.head_dim : 0);
}

double work_of(const BackwardPass& pass, const core::AttentionProblem& problem) {
  return work_of(pass.grid, pass.kernel.shape().side(), problem, costs_of(pass));
}

double steps_of_usual_item(const BackwardKernel& kernel, const kernels::Schedule& schedule,
                           const core::AttentionProblem& problem) {
  const core::Sequence sequence = typical_sequence(problem.batch);
  const int seen = problem.band.queries(sequence, sequence.keys / 2).size();
  return (seen + kernel.tile_rows() / 2.0) * schedule.head_step / kernel.shape().tile_columns;
}

double bytes_of_shares(const KeyCuts& cuts, const core::AttentionProblem& problem) {
  return 4.0 * cuts.shares() * problem.batch.slabs() * problem.batch.k_rows * problem.kv_heads *
         (core::round_up(problem.head_dim, 4) + core::round_up(problem.value_dim, 4));
}

LeastTime::LeastTime(const BackwardChoice& uncut, const core::AttentionProblem& problem,
                     const Hardware& hardware)
    : problem_(problem), uncut_(time_for_queries(uncut, problem, true)) {
  for (const BackwardPass& pass : uncut.passes) {
    const double workers = 1.0 * hardware.multiprocessors / blocks_per_item(pass.kernel);
    uncut_ += work_of(pass, problem) / workers;
    if (pass.kernel.shape().key_major) {
      for_each_cut_ += costs_of(pass).fixed * pass.grid.schedule.items() / workers;
    }
  }
}

double LeastTime::with(const KeyCuts& cuts) const {
  return uncut_ + (cuts.shares() - 1) * for_each_cut_ + time_for_shares(cuts, problem_);
}

double time_of(const BackwardChoice& choice, const core::AttentionProblem& problem,
               const Hardware& hardware) {
  if (choice.passes.empty()) {
    return 0;
  }
  Timeline timeline(hardware.multiprocessors / blocks_per_item(choice.passes.front().kernel));
  for (const BackwardPass& pass : choice.passes) {
    ItemCosts costs = costs_of(pass);
    costs.step *= slowdown_by_misses(pass, problem, hardware);
    timeline.add_pass(pass.grid, pass.kernel.shape().side(), problem, costs);
  }
  return timeline.end() +
         time_lost_to_order(choice.passes.front(), problem, hardware, timeline.end()) +
         time_for_queries(choice, problem, choice.is_relayed()) +
         time_for_shares(choice.cuts, problem);
}

}  // namespace tilewise::cuda
