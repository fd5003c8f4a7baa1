#pragma once

#include <tilewise/error.hpp>
#include <tilewise/execution.hpp>

#include "cuda/driver/gpu.hpp"
#include "cuda/launch/planning.hpp"

namespace tilewise::cuda {

// Throws Unavailable, naming the cause, unless there are kernels for this device.
const Gpu& supported_gpu(int index);

// As TILEWISE_FORCE would have it.
Hardware hardware_of(const Gpu& gpu);

// Tensors aligned otherwise than the planned ones are planned again, for the same workspace.
template <class Plan>
Plan within_workspace(Plan replanned, const Execution& execution) {
  if (replanned.workspace_bytes() > execution.workspace_bytes) {
    throw InvalidArgument("TILEWISE_FORCE has changed since the call was planned");
  }
  return replanned;
}

}  // namespace tilewise::cuda
