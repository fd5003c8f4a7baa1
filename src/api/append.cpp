#include <tilewise/append.hpp>

#include "api/run_checks.hpp"
#include "cpu/backend.hpp"
#include "cuda/backend.hpp"
#include "problem/append.hpp"
#include "problem/argument.hpp"

namespace tilewise {

void append(const AppendTensors& tensors, const AppendOptions& options,
            const Execution& execution) {
  const core::AppendProblem problem = problem::check(tensors, options);
  const Device device = tensors.k.device;
  check_run(problem, device, execution);
  if (!problem::has_elements(tensors.k) && problem.heads == 0) {
    return;
  }
  if (device.kind == DeviceKind::Cpu) {
    cpu::append(problem, execution);
  } else {
    cuda::append(problem, device.index, execution);
  }
}

}  // namespace tilewise
