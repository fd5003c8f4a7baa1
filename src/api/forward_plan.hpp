#pragma once

#include <optional>

#include "api/run_checks.hpp"
#include "cpu/backend.hpp"
#include "cuda/backend.hpp"
#include "problem/attention.hpp"
#include "problem/overrides.hpp"
#include "problem/paged_attention.hpp"
#include "problem/user_variant.hpp"

namespace tilewise {

// What a plan holds and does, whether its keys are paged or not.
template <class Tensors, class Options, class GpuPlan>
class ForwardPlan {
 public:
  ForwardPlan(const Tensors& tensors, const Options& options)
      : tensors_(tensors), options_(options) {
    problem::check(tensors, options);
    if constexpr (requires { options.variant; }) {
      code_ = problem::code_of(tensors, options.variant);
    }
    if (tensors.q.device.kind == DeviceKind::Cuda) {
      const core::AttentionProblem problem = lower(tensors);
      if (!problem.has_no_rows()) {
        gpu_.emplace(problem, tensors.q.device.index);
      }
      checks_gpu_indices_ = problem::checking_mode();
    } else if (code_) {
      cpu::compile_variant(lower(tensors));
    }
  }

  [[nodiscard]] std::size_t workspace_bytes() const { return gpu_ ? gpu_->workspace_bytes() : 0; }

  void run(const Tensors& tensors, const Execution& execution) const {
    problem::check_as_planned(tensors, tensors_);
    const core::AttentionProblem problem = lower(tensors);
    check_run(problem, tensors.q.device, execution, workspace_bytes(), checks_gpu_indices_);
    if (gpu_) {
      gpu_->run(problem, execution);
    } else if (!problem.has_no_rows()) {
      cpu::forward(problem, execution);
    }
  }

 private:
  [[nodiscard]] core::AttentionProblem lower(const Tensors& tensors) const {
    core::AttentionProblem problem = problem::lower(tensors, options_);
    problem.features.get<core::UserVariant>().code = code_.get();
    return problem;
  }

  Tensors tensors_;
  Options options_;
  std::shared_ptr<const core::UserCode> code_;
  std::optional<GpuPlan> gpu_;
  bool checks_gpu_indices_ = false;
};

}  // namespace tilewise
