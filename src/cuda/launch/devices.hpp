#pragma once

#include "cuda/driver/gpu.hpp"

namespace tilewise::cuda {

// Throws Unavailable, naming the cause, unless there are kernels for this device.
const Gpu& supported_gpu(int index);

}  // namespace tilewise::cuda
