#include <tilewise/attention.hpp>

#include "api/run_checks.hpp"
#include "cpu/backend.hpp"
#include "cuda/backend.hpp"
#include "problem/attention.hpp"
#include "problem/overrides.hpp"

namespace tilewise {

struct AttentionPlan::State {
  AttentionTensors tensors;
  AttentionOptions options;
  std::optional<cuda::ForwardPlan> gpu;
  bool checks_gpu_lengths = false;
};

AttentionPlan::AttentionPlan(const AttentionTensors& tensors, const AttentionOptions& options) {
  problem::check(tensors, options);
  auto state = std::make_shared<State>(State{tensors, options, std::nullopt});
  if (tensors.q.device.kind == DeviceKind::Cuda) {
    const core::AttentionProblem problem = problem::lower(tensors, options);
    if (!problem.has_no_rows()) {
      state->gpu.emplace(problem, tensors.q.device.index);
    }
    state->checks_gpu_lengths = problem::checking_mode();
  }
  state_ = std::move(state);
}

std::size_t AttentionPlan::workspace_bytes() const noexcept {
  return state_->gpu ? state_->gpu->workspace_bytes() : 0;
}

void AttentionPlan::run(const AttentionTensors& tensors, const Execution& execution) const {
  const State& state = *state_;
  problem::check_as_planned(tensors, state.tensors);
  const core::AttentionProblem problem = problem::lower(tensors, state.options);
  check_run(problem.batch, tensors.q.device, execution, workspace_bytes(),
            state.checks_gpu_lengths);
  if (state.gpu) {
    state.gpu->run(problem, execution);
  } else if (!problem.has_no_rows()) {
    cpu::forward(problem, execution);
  }
}

}  // namespace tilewise
