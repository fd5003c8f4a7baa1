#include <cstdint>

#include "cuda/backend.hpp"
#include "cuda/kernels/parameters.hpp"
#include "cuda/launch/devices.hpp"
#include "cuda/launch/forward_launch.hpp"
#include "cuda/launch/loaded_kernels.hpp"

namespace tilewise::cuda {

using core::i64;

// The workspace holds the counter of claimed work, then the splits' statistics and outputs.
struct ForwardPlan::State {
  const Gpu* gpu = nullptr;
  int device = 0;
  ForwardChoice choice;
  std::uint64_t addresses = 0;
  const Kernel* forward = nullptr;
  const Kernel* combine = nullptr;  // null without splits
  i64 rows = 0;
  std::size_t workspace_bytes = 0;
};

ForwardPlan::ForwardPlan(const core::AttentionProblem& problem, int device) {
  auto state = std::make_shared<State>();
  const Gpu& gpu = supported_gpu(device);
  state->gpu = &gpu;
  state->device = device;
  state->choice = choose_forward(problem, hardware_of(gpu), problem::Overrides::from_environment());
  state->addresses = forward_addresses(problem);
  const ForwardKernel& kernel = state->choice.kernel;
  state->forward = &loaded_kernel(gpu, kernel);

  const int batches = problem.batch.slabs();
  state->rows = i64{batches} * problem.heads * problem.batch.q_rows;
  state->workspace_bytes = state->choice.grid.claims_work ? kCounterBytes : 0;
  if (const int splits = state->choice.grid.schedule.splits; splits > 1) {
    state->combine = &loaded_kernel(gpu, combine_entry(kernel));
    state->workspace_bytes =
        kCounterBytes + state->rows * splits * (2 + problem.value_dim) * sizeof(float);
  }
  state_ = std::move(state);
}

std::size_t ForwardPlan::workspace_bytes() const { return state_->workspace_bytes; }

void ForwardPlan::run(const core::AttentionProblem& problem, const Execution& execution) const {
  const std::shared_ptr<const State> chosen =
      forward_addresses(problem) == state_->addresses
          ? state_
          : within_workspace(ForwardPlan(problem, state_->device), execution).state_;
  const State& state = *chosen;
  const Grid& grid = state.choice.grid;
  const ContextScope context(*state.gpu);
  kernels::ForwardParameters parameters = {};
  parameters.problem = problem;
  if (state.combine != nullptr) {
    auto* statistics =
        reinterpret_cast<float*>(static_cast<std::byte*>(execution.workspace) + kCounterBytes);
    parameters.splits = {.outputs = statistics + 2 * state.rows * grid.schedule.splits,
                         .statistics = statistics};
  }
  launch_forward(*state.forward, state.choice, parameters, execution);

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
