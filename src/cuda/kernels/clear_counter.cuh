// Zeroes the counter from which a kernel claims its work. Unlike a memset, it lets that kernel
// start while the one before is finishing.
#pragma once

#include "cuda/kernels/parameters.hpp"
#include "cuda/ptx/warp.cuh"
#include "cuda/tile/layout.hpp"  // every program uses its namespace

namespace tilewise::kernels {

TILEWISE_INLINE void clear_counter(const CounterParameters& parameters) {
  ptx::allow_next_kernel();
  ptx::wait_for_previous_kernel();
  *parameters.counter = 0;
}

}  // namespace tilewise::kernels
