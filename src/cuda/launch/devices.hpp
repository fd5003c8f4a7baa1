#pragma once

#include <tilewise/error.hpp>
#include <tilewise/execution.hpp>

#include "cuda/driver/gpu.hpp"
#include "cuda/launch/planning.hpp"

namespace tilewise::cuda {

// Throws Unavailable, naming the cause, unless there are kernels for this device.
const Gpu& supported_gpu(int index);

inline Hardware hardware_of(const Gpu& gpu) { return {gpu.multiprocessors(), gpu.l2_bytes()}; }

// Tensors aligned otherwise than the planned ones may need other kernels.
template <class Plan, class Problem>
void run_realigned(const Problem& problem, int device, const Execution& execution) {
  const Plan plan(problem, device);
  if (plan.workspace_bytes() > execution.workspace_bytes) {
    throw InvalidArgument("TILEWISE_FORCE has changed since the call was planned");
  }
  plan.run(problem, execution);
}

}  // namespace tilewise::cuda
