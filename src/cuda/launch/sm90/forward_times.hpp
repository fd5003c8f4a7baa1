// Rough times of Hopper's forward kernel, in nanoseconds. The constants are fitted to an H100.
#pragma once

#include "cuda/launch/forward_tiles.hpp"

namespace tilewise::cuda::sm90 {

// `stages_output` says whether its tiles leave room for TMA to store the output.
TimedKernel with_best_splits(KernelChoice<kernels::sm90::ForwardConfig> kernel, bool stages_output,
                             const ForwardRequest& request);

}  // namespace tilewise::cuda::sm90
