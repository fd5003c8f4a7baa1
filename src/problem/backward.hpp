#pragma once

#include <tilewise/backward.hpp>

#include "core/problem.hpp"

namespace tilewise::problem {

// The counterparts of those in attention.hpp.
void check(const AttentionTensors& tensors, const GradientTensors& gradients,
           const AttentionOptions& options);

void check_as_planned(const GradientTensors& gradients, const GradientTensors& planned);

core::BackwardProblem lower(const AttentionTensors& tensors, const GradientTensors& gradients,
                            const AttentionOptions& options,
                            const BackwardOptions& backward_options);

}  // namespace tilewise::problem
