#include "cuda/launch/forward_launch.hpp"

#include "cuda/launch/loaded_kernels.hpp"
#include "cuda/launch/row_map.hpp"

namespace tilewise::cuda {
namespace {

void encode_maps(const kernels::sm90::ForwardConfig& config, kernels::ForwardParameters& into) {
  const core::AttentionProblem& problem = into.problem;
  if (config.q_granule == tile::kByTma) {
    encode_tensor_map(&into.q_map,
                      describe_rows(problem.q, problem.head_dim, tile::kWarpgroupRows));
  }
  if (config.staged_panels > 0) {
    encode_tensor_map(&into.out_map,
                      describe_rows(problem.out, problem.value_dim, tile::kWarpRows));
  }
  if (config.kv_granule == tile::kByTma) {
    const int rows = config.paged ? config.piece_rows : config.tile_columns;
    encode_tensor_map(&into.k_map, describe_rows(problem.k, problem.head_dim, rows));
    encode_tensor_map(&into.v_map, describe_rows(problem.v, problem.value_dim, rows));
  }
}

}  // namespace

std::uint64_t forward_addresses(const core::AttentionProblem& problem) {
  return 2 * address_signature({&problem.q, &problem.k, &problem.v, &problem.out},
                               problem.features) +
         static_cast<int>(problem.pages.enabled() && problem.values_lie_in_keys());
}

ForwardKernels load_forward(const Gpu& gpu, const ForwardChoice& choice) {
  return {&loaded_kernel(gpu, choice.kernel),
          choice.grid.claims_work ? &loaded_kernel(gpu, clear_counter_entry()) : nullptr};
}

void launch_forward(const ForwardKernels& loaded, const ForwardChoice& choice,
                    kernels::ForwardParameters& parameters, const Execution& execution) {
  parameters.schedule = choice.grid.schedule;
  if (const auto* config = choice.kernel.on_hopper()) {
    encode_maps(*config, parameters);
  }
  if (choice.grid.claims_work) {
    parameters.claimed_items = static_cast<core::u32*>(execution.workspace);
  }
  if (choice.grid.claims_work && !parameters.follows_decode) {
    const kernels::CounterParameters counter = {parameters.claimed_items};
    loaded.clear_counter->launch(
        {.blocks = 1, .threads = 1, .stream = execution.stream, .overlaps_previous = true},
        &counter);
  }
  loaded.attend->launch({.blocks = choice.grid.blocks,
                         .threads = choice.kernel.threads(),
                         .stream = execution.stream,
                         .overlaps_previous = choice.overlaps()},
                        &parameters);
}

}  // namespace tilewise::cuda
