#include "cuda/launch/relay_choice.hpp"

#include <algorithm>

#include "cuda/launch/backward_times.hpp"

namespace tilewise::cuda {
namespace {

using core::ceil_div;
using core::i64;

// Spare multiprocessors join the pass once they have prepared all, unless they are to finish dQ.
// That needs the pass's length, or too many might stand idle.
bool spares_rejoin(const BackwardChoice& choice, const core::Batch& batch) {
  return choice.dq_slices == 0 || choice.adds_in_order() || hides_lengths(batch) ||
         choice.passes.front().kernel.shape().listed;
}

// None if a relay would not pay.
int count_spare_blocks(const BackwardChoice& choice, const core::AttentionProblem& problem,
                       int multiprocessors) {
  const BackwardPass& pass = choice.passes.front();
  const i64 items = pass.grid.schedule.items();
  // Few items repay a relay only if they are long, and it also finishes dQ.
  const bool saves_little = spares_rejoin(choice, problem.batch) || problem.batch.q_rows < 512;
  if (items < i64{saves_little ? 6 : 3} * multiprocessors) {
    return 0;
  }
  const double queries = 1.0 * problem.batch.slabs() * problem.batch.q_rows * problem.heads;
  const double to_prepare = queries * 5 * problem.value_dim;  // O, its guard bits and dO
  const auto time_of_pass = [&](int spare) {
    return pass_time(pass.kernel, pass.grid.schedule, problem, multiprocessors - spare);
  };
  const auto stays_ahead = [&](int spare) {
    const double margin = hides_lengths(problem.batch) ? 2 : 1.25;
    return spare * kBytesAlone * time_of_pass(spare) > margin * to_prepare;
  };
  const int most = multiprocessors / 4;
  if (spares_rejoin(choice, problem.batch)) {
    // Lists may make the pass short, so get it prepared soon.
    int spare = pass.kernel.shape().listed ? most : most / 2;
    while (spare <= most && !stays_ahead(spare)) {
      ++spare;
    }
    return spare <= most ? spare : 0;
  }

  const double bytes = to_prepare + queries * sizeof(float) * problem.head_dim;
  // The first tiles to prepare and the last to finish have nothing to run beside.
  const double exposed = bytes * 2 * multiprocessors / static_cast<double>(items);
  const auto whole_time = [&](int spare) {
    const double time = time_of_pass(spare);
    const double left = std::max(bytes - spare * kBytesAlone * time, exposed);
    return time + left / (multiprocessors * kBytesTogether);
  };
  int best = 0;
  for (int spare = 1; spare <= most; ++spare) {
    // Multiprocessors that would not shorten the pass may as well be spare.
    best = stays_ahead(spare) && whole_time(spare) <= whole_time(best) ? spare : best;
  }
  return best;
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
  // Shared biases take items in an order of their own.
  if (kernel.on_hopper() == nullptr || !kernel.shape().key_major || keys.inner_batches > 1) {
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
  if (spares_rejoin(choice, problem.batch)) {
    grid.claims_work = true;
  } else {
    grid.blocks = first_blocks;
  }

  kernels::Schedule& queries = choice.query_tiles;
  queries.section_strips = keys.section_strips * keys.head_step;
  queries.follows_keys = true;
  // A section's first item may need its last queries; a packed one needs only its own sequence's.
  const i64 section = problem.batch.packed() ? 1 : i64{keys.section_strips} * keys.tiles_per_strip;
  const i64 early_items = core::round_up(first_items, section);
  const i64 early_tiles = ceil_div<i64>(early_items * queries.items(), keys.items());
  choice.relay = {
      .spare_blocks = static_cast<core::u32>(spare),
      .early_tiles = static_cast<core::u32>(std::min<i64>(early_tiles, queries.items())),
      .key_tiles_per_strip = keys.tiles_per_strip,
      .item_heads = keys.head_step,
      .key_tile_rows = kernel.tile_rows()};
}

}  // namespace tilewise::cuda
