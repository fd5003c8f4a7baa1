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

// Addresses affect only how the kernel loads and stores, never the workspace it needs.
ForwardChoice choose_forward(const core::AttentionProblem& problem, const Hardware& hardware,
                             const problem::Overrides& forced);

}  // namespace tilewise::cuda
