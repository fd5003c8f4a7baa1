#include <cstdint>
#include <optional>

#include "cuda/backend.hpp"
#include "cuda/kernels/parameters.hpp"
#include "cuda/launch/devices.hpp"
#include "cuda/launch/forward_launch.hpp"
#include "cuda/launch/loaded_kernels.hpp"
#include "cuda/launch/quantize.hpp"
#include "cuda/launch/tile_listing.hpp"

namespace tilewise::cuda {

using core::i64;

// The workspace holds the counter of claimed work, the splits' statistics and outputs, the lists
// of tiles, and then the quantised inputs.
struct ForwardPlan::State {
  const Gpu* gpu = nullptr;
  int device = 0;
  std::uint64_t addresses = 0;
  std::optional<Quantization> quantization;
  ForwardChoice choice;
  const Kernel* quantize = nullptr;
  ForwardKernels forward = {};
  const Kernel* combine = nullptr;  // null without splits
  i64 rows = 0;
  std::optional<TileListing> listing = {};
  std::size_t lists_offset = 0;
  std::size_t forward_bytes = 0;
};

ForwardPlan::ForwardPlan(const core::AttentionProblem& problem, int device) {
  const Gpu& gpu = supported_gpu(device);
  const Hardware hardware = hardware_of(gpu);
  hardware.check_products(problem);
  const auto quantization = problem.quantizes ? std::optional(Quantization(problem)) : std::nullopt;
  auto state = std::make_shared<State>(State{
      .gpu = &gpu,
      .device = device,
      .addresses = forward_addresses(problem),
      .quantization = quantization,
      .choice =
          choose_forward(quantization ? quantized(quantization->parameters(problem)) : problem,
                         hardware, problem::Overrides::from_environment())});
  if (quantization) {
    state->quantize = &loaded_kernel(gpu, quantize_entry(quantization->config()));
  }
  const ForwardKernel& kernel = state->choice.kernel;
  state->forward = load_forward(gpu, state->choice);

  state->rows = i64{problem.batch.slabs()} * problem.heads * problem.batch.q_rows;
  state->forward_bytes = state->choice.grid.claims_work ? kCounterBytes : 0;
  if (const int splits = state->choice.grid.schedule.splits; splits > 1) {
    state->combine = &loaded_kernel(gpu, combine_entry(kernel));
    state->forward_bytes =
        kCounterBytes + state->rows * splits * (2 + problem.value_dim) * sizeof(float);
  }
  if (kernel.shape().listed) {
    TileListing& listing = state->listing.emplace(problem, gpu);
    listing.add_pass(problem, kernels::Side::Queries, state->choice.grid.schedule,
                     kernel.tile_rows(), kernel.shape().tile_columns);
    state->lists_offset = core::round_up<std::size_t>(state->forward_bytes, 16);
    state->forward_bytes = state->lists_offset + listing.workspace_bytes();
  }
  state_ = std::move(state);
}

std::size_t ForwardPlan::workspace_bytes() const {
  return state_->forward_bytes +
         (state_->quantization ? state_->quantization->workspace_bytes() : 0);
}

void ForwardPlan::run(const core::AttentionProblem& problem, const Execution& execution) const {
  const std::shared_ptr<const State> chosen =
      forward_addresses(problem) == state_->addresses
          ? state_
          : within_workspace(ForwardPlan(problem, state_->device), execution).state_;
  const State& state = *chosen;
  const Grid& grid = state.choice.grid;
  auto* workspace = static_cast<std::byte*>(execution.workspace);
  const ContextScope context(*state.gpu);
  kernels::ForwardParameters parameters = {};
  parameters.problem = problem;
  if (const auto& quantization = state.quantization) {
    const kernels::QuantizeParameters inputs =
        quantization->parameters(problem, workspace + state.forward_bytes);
    state.quantize->launch({.blocks = quantization->blocks(),
                            .threads = static_cast<unsigned>(quantization->config().threads()),
                            .stream = execution.stream},
                           &inputs);
    parameters.problem = quantized(inputs);
    parameters.block_scales = inputs.scales;
  }
  if (state.combine != nullptr) {
    auto* statistics = reinterpret_cast<float*>(workspace + kCounterBytes);
    parameters.splits = {.outputs = statistics + 2 * state.rows * grid.schedule.splits,
                         .statistics = statistics};
  }
  if (state.listing) {
    state.listing->launch(problem, workspace + state.lists_offset, execution.stream);
    parameters.lists = state.listing->lists(0, workspace + state.lists_offset);
  }
  launch_forward(state.forward, state.choice, parameters, execution);

  if (state.combine != nullptr) {
    const kernels::CombineParameters combine = {problem, parameters.splits, grid.schedule.splits};
    state.combine->launch({.blocks = blocks_for_rows(*state.gpu, state.rows),
                           .threads = kernels::kRowKernelThreads,
                           .stream = execution.stream,
                           .overlaps_previous = true},
                          &combine);
  }
}

}  // namespace tilewise::cuda
