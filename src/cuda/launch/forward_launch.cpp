#include "cuda/launch/forward_launch.hpp"

#include "cuda/launch/row_map.hpp"

namespace tilewise::cuda {
namespace {

void encode_maps(const kernels::sm90::ForwardConfig& config, kernels::ForwardParameters& into) {
  const core::AttentionProblem& problem = into.problem;
  if (config.q_granule == tile::kByTma) {
    encode_tensor_map(&into.q_map,
                      describe_rows(problem.q, problem.head_dim, tile::kWarpgroupRows));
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

void launch_forward(const Kernel& kernel, const ForwardChoice& choice,
                    kernels::ForwardParameters& parameters, const Execution& execution) {
  parameters.schedule = choice.grid.schedule;
  if (const auto* config = choice.kernel.on_hopper()) {
    encode_maps(*config, parameters);
  }
  if (choice.grid.claims_work) {
    parameters.claimed_items = static_cast<core::u32*>(execution.workspace);
  }
  const bool clears_counter = choice.grid.claims_work && !parameters.follows_decode;
  if (clears_counter) {
    fill_words(parameters.claimed_items, 0, 1, execution.stream);
  }
  kernel.launch({.blocks = choice.grid.blocks,
                 .threads = choice.kernel.threads(),
                 .stream = execution.stream,
                 .overlaps_previous = choice.kernel.shape().paged && !clears_counter},
                &parameters);
}

}  // namespace tilewise::cuda
