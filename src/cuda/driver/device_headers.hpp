// The kernels' source, embedded in the library when it is built.
#pragma once

#include <span>

#include "jit/compiler.hpp"

namespace tilewise::cuda {

// Everything that device code includes, named by its path under src/.
std::span<const jit::Header> device_headers();

}  // namespace tilewise::cuda
