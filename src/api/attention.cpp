#include <array>
#include <cstdint>
#include <vector>

#include <tilewise/attention.hpp>

#include "cpu/backend.hpp"
#include "cuda/backend.hpp"
#include "problem/argument.hpp"
#include "problem/attention.hpp"
#include "problem/lengths.hpp"
#include "problem/overrides.hpp"

namespace tilewise {
namespace {

constexpr std::size_t kWorkspaceAlignment = 16;

void check_workspace(const Execution& execution, std::size_t needed) {
  const std::size_t given = execution.workspace == nullptr ? 0 : execution.workspace_bytes;
  if (given < needed) {
    problem::fail("the workspace has ", given, " bytes; this plan needs ", needed);
  }
  if (needed > 0 &&
      reinterpret_cast<std::uintptr_t>(execution.workspace) % kWorkspaceAlignment != 0) {
    problem::fail("the workspace has address ", execution.workspace, "; expected a multiple of ",
                  kWorkspaceAlignment);
  }
}

void check_lengths_on_gpu(core::Batch batch, int device, void* stream) {
  std::vector<std::vector<core::i64>> copies;
  for (core::IndexArray* array : {&batch.q_offsets, &batch.k_offsets, &batch.key_lengths}) {
    if (array->data != nullptr) {
      const int count = batch.sequences + (array == &batch.key_lengths ? 0 : 1);
      copies.push_back(cuda::read_back(*array, count, device, stream));
      *array = {.data = copies.back().data(), .stride = 1, .wide = true};
    }
  }
  problem::check_lengths(batch);
}

}  // namespace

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
  check_workspace(execution, workspace_bytes());
  const core::AttentionProblem problem = problem::lower(tensors, state.options);

  if (tensors.q.device.kind == DeviceKind::Cpu) {
    problem::check_lengths(problem.batch);
    if (!problem.has_no_rows()) {
      cpu::forward(problem, execution);
    }
    return;
  }
  if (state.checks_gpu_lengths) {
    check_lengths_on_gpu(problem.batch, tensors.q.device.index, execution.stream);
  }
  if (state.gpu) {
    state.gpu->run(problem, execution);
  }
}

}  // namespace tilewise
