#include <tilewise/merge.hpp>

#include "cpu/backend.hpp"
#include "cuda/backend.hpp"
#include "problem/merge.hpp"

namespace tilewise {

void merge(std::span<const PartialResult> parts, const PartialResult& result,
           const Execution& execution) {
  const problem::CheckedMerge checked = problem::check(parts, result);
  if (checked.problem.has_no_rows()) {
    return;
  }
  if (result.out.device.kind == DeviceKind::Cpu) {
    cpu::merge(checked.problem, checked.parts, execution);
  } else {
    cuda::merge(checked.problem, checked.parts, result.out.device.index, execution);
  }
}

void merge_backward(const PartialResult& part, const PartialResult& result,
                    const PartialResult& d_result, const PartialResult& d_part,
                    const Execution& execution) {
  const core::MergeBackwardProblem problem = problem::check(part, result, d_result, d_part);
  if (problem.forward.has_no_rows()) {
    return;
  }
  if (result.out.device.kind == DeviceKind::Cpu) {
    cpu::merge_backward(problem, execution);
  } else {
    cuda::merge_backward(problem, result.out.device.index, execution);
  }
}

}  // namespace tilewise
