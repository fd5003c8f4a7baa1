// The kernels' source, embedded in the library when it is built.
#pragma once

#include <span>

#include "jit/compiler.hpp"

namespace tilewise::cuda {

// src/core/*.hpp, src/cuda/**/*.cuh and src/cuda/kernels/**/*.hpp, named by their path under src/.
std::span<const jit::Header> device_headers();

}  // namespace tilewise::cuda
