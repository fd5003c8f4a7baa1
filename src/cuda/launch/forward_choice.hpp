// Chooses the forward kernel and its schedule for a problem. Needs no GPU.
#pragma once

#include "cuda/kernels/sm90/forward_config.hpp"
#include "cuda/launch/planning.hpp"

namespace tilewise::cuda {

using ForwardKernel = KernelChoice<kernels::sm90::ForwardConfig>;

struct ForwardChoice {
  ForwardKernel kernel;
  Grid grid;
};

// What the kernel does in a paged call.
struct ForwardDuties {
  bool takes_tiles = true;
  int shared_queries = 0;  // the most that a job may have; 0 if it takes no shares
};

// Addresses affect only how the kernel loads and stores, never the workspace it needs.
ForwardChoice choose_forward(const core::AttentionProblem& problem, const Hardware& hardware,
                             const problem::Overrides& forced, const ForwardDuties& duties = {});

}  // namespace tilewise::cuda
