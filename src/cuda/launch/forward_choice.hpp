// Chooses the forward kernel and its schedule for a problem. Needs no GPU.
#pragma once

#include "cuda/kernels/sm80/forward_config.hpp"
#include "cuda/kernels/sm90/forward_config.hpp"
#include "cuda/launch/planning.hpp"

namespace tilewise::cuda {

using ForwardKernel = ScheduledKernel<kernels::ForwardShape, kernels::sm80::ForwardConfig,
                                      kernels::sm90::ForwardConfig>;

struct ForwardChoice {
  ForwardKernel kernel;
  Grid grid;
  int resident_blocks = 0;  // that the GPU runs at once

  // Whether the kernel may start before the one before it ends. Lists are read as constants.
  [[nodiscard]] bool overlaps() const {
    return kernel.shape().paged || (kernel.on_hopper() != nullptr && !kernel.shape().listed);
  }
};

// What the kernel does in a paged call.
struct ForwardDuties {
  bool takes_tiles = true;
  int shared_queries = 0;  // the most that a job may have; 0 if it takes no shares
};

// The most rows in a tile of a kernel that takes shares.
int tallest_shared_tile(const core::AttentionProblem& problem, const Hardware& hardware,
                        const problem::Overrides& forced);

// Addresses affect only how the kernel loads and stores, never the workspace it needs.
ForwardChoice choose_forward(const core::AttentionProblem& problem, const Hardware& hardware,
                             const problem::Overrides& forced, const ForwardDuties& duties = {});

}  // namespace tilewise::cuda
