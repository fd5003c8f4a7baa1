#include <tilewise/backward.hpp>

#include "api/run_checks.hpp"
#include "cpu/backend.hpp"
#include "cuda/backend.hpp"
#include "problem/attention.hpp"
#include "problem/backward.hpp"
#include "problem/overrides.hpp"
#include "problem/user_variant.hpp"

namespace tilewise {

struct BackwardPlan::State {
  AttentionTensors tensors;
  GradientTensors gradients;
  AttentionOptions options;
  BackwardOptions backward_options;
  std::shared_ptr<const core::UserCode> code;
  std::optional<cuda::BackwardPlan> gpu;
  bool checks_gpu_lengths = false;

  [[nodiscard]] core::BackwardProblem lower(const AttentionTensors& given,
                                            const GradientTensors& wanted) const {
    core::BackwardProblem problem = problem::lower(given, wanted, options, backward_options);
    problem.forward.features.get<core::UserVariant>().code = code.get();
    return problem;
  }
};

BackwardPlan::BackwardPlan(const AttentionTensors& tensors, const GradientTensors& gradients,
                           const AttentionOptions& options,
                           const BackwardOptions& backward_options) {
  problem::check(tensors, gradients, options);
  auto state = std::make_shared<State>(
      State{tensors, gradients, options, backward_options,
            problem::code_of(tensors, options.variant, gradients.d_parameters), std::nullopt});
  if (tensors.q.device.kind == DeviceKind::Cuda) {
    state->gpu.emplace(state->lower(tensors, gradients), tensors.q.device.index);
    state->checks_gpu_lengths = problem::checking_mode();
  } else if (state->code) {
    cpu::compile_variant(state->lower(tensors, gradients).forward);
  }
  state_ = std::move(state);
}

std::size_t BackwardPlan::workspace_bytes() const noexcept {
  return state_->gpu ? state_->gpu->workspace_bytes() : 0;
}

void BackwardPlan::run(const AttentionTensors& tensors, const GradientTensors& gradients,
                       const Execution& execution) const {
  const State& state = *state_;
  problem::check_as_planned(tensors, state.tensors);
  problem::check_as_planned(gradients, state.gradients);
  const core::BackwardProblem problem = state.lower(tensors, gradients);
  check_run(problem.forward, tensors.q.device, execution, workspace_bytes(),
            state.checks_gpu_lengths);
  if (state.gpu) {
    state.gpu->run(problem, execution);
  } else {
    cpu::backward(problem, execution);
  }
}

}  // namespace tilewise
