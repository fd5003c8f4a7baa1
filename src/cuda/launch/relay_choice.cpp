#include "cuda/launch/relay_choice.hpp"

#include <algorithm>
#include <cmath>

#include "cuda/launch/backward_times.hpp"

namespace tilewise::cuda {
namespace {

using core::ceil_div;
using core::i64;

// What a multiprocessor reads in a nanosecond while the others compute.
constexpr double kBytesAlone = 33;

// A list's items come in no order that finishing could follow.
bool spares_finish_dq(const BackwardChoice& choice) {
  return choice.dq_slices > 0 && !choice.adds_in_order() &&
         !choice.passes.front().kernel.shape().listed;
}

// Where equal items fill their last round, those that the spares miss would take another.
bool adds_a_long_round(i64 items, double item_time, double time_to_prepare, int spare,
                       int multiprocessors) {
  const double missed = spare * std::ceil(2 * time_to_prepare / item_time);
  return item_time > time_to_prepare &&
         missed > static_cast<double>(core::round_up<i64>(items, multiprocessors) - items);
}

// None if a relay would not pay.
int count_spare_blocks(const BackwardChoice& choice, const core::AttentionProblem& problem,
                       int multiprocessors) {
  const BackwardPass& pass = choice.passes.front();
  // Few items repay a relay only if they are long, and it also finishes dQ.
  const bool saves_much =
      spares_finish_dq(choice) && !problem.batch.hides_lengths() && problem.batch.q_rows >= 512;
  const i64 items = pass.grid.schedule.items();
  if (items < i64{saves_much ? 3 : choice.dq_slices > 0 ? 6 : 7} * multiprocessors) {
    return 0;
  }
  const int most = multiprocessors / 4;
  const double queries = 1.0 * problem.batch.slabs() * problem.batch.q_rows * problem.heads;
  const double to_prepare = queries * 5 * problem.value_dim;  // O, its guard bits and dO
  const double margin = problem.batch.hides_lengths() ? 2 : 1.25;
  const double work = work_of(pass, problem);
  // Lists may make the pass short, so get it prepared soon.
  for (int spare = pass.kernel.shape().listed ? most : most / 2; spare <= most; ++spare) {
    const double time = to_prepare / (spare * kBytesAlone);
    if (work / (multiprocessors - spare) > margin * time) {
      const bool delays =
          !is_uneven(problem) &&
          adds_a_long_round(items, work / static_cast<double>(items), time, spare, multiprocessors);
      return delays ? 0 : spare;
    }
  }
  return 0;
}

}  // namespace

void add_relay(BackwardChoice& choice, const core::AttentionProblem& problem,
               const Hardware& hardware, const problem::Overrides& forced) {
  if (choice.passes.empty()) {
    return;
  }
  auto& [kernel, grid] = choice.passes.front();
  const kernels::Schedule& keys = grid.schedule;
  choice.relay.key_tile_rows = kernel.tile_rows();  // an ordered pass needs it too
  // Shared biases take items in an order of their own, and twins need whole pairs of
  // multiprocessors.
  if (kernel.on_hopper() == nullptr || !kernel.shape().key_major || keys.inner_batches > 1 ||
      blocks_per_item(kernel) > 1) {
    return;
  }
  const int multiprocessors = hardware.multiprocessors;
  const int usual = count_spare_blocks(choice, problem, multiprocessors);
  const int spare = std::min(forced.find("spare").value_or(usual), multiprocessors - 1);
  if (spare <= 0) {
    return;
  }
  const unsigned first_blocks = std::min<unsigned>(grid.blocks, multiprocessors - spare);
  const i64 first_items = i64{first_blocks} * (grid.claims_work ? 2 : 1);
  grid.claims_work = true;

  kernels::Schedule& queries = choice.query_tiles;
  queries.section_strips = keys.whole_strips_in_section() * keys.head_step;
  queries.follows_keys = true;
  // A section's first item may need its last queries; a packed one needs only its own sequence's.
  const i64 section = problem.batch.packed() ? 1
                                             : i64{keys.whole_strips_in_section()} * keys.splits *
                                                   keys.tiles_per_strip;
  const i64 early_items = core::round_up(first_items, section);
  const i64 early_tiles = ceil_div<i64>(early_items * queries.items(), keys.items());
  choice.relay = {
      .spare_blocks = static_cast<core::u32>(spare),
      .first_leaving_block = spares_finish_dq(choice) ? first_blocks : ~0U,
      .early_tiles = static_cast<core::u32>(std::min<i64>(early_tiles, queries.items())),
      .key_tiles_per_strip = static_cast<core::u32>(keys.tiles_per_strip),
      .item_heads = keys.head_step,
      .key_tile_rows = kernel.tile_rows(),
      .splits = keys.splits};
}

}  // namespace tilewise::cuda
