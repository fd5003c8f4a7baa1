// Rough times of backward's key-major passes, in nanoseconds on an H100. Only their ratios are
// used.
#pragma once

#include "cuda/launch/backward_choice.hpp"

namespace tilewise::cuda {

// What a multiprocessor reads in a nanosecond while the others compute, and while all move memory.
inline constexpr double kBytesAlone = 33;
inline constexpr double kBytesTogether = 14;

// For a schedule whose items are counted.
double pass_time(const BackwardKernel& kernel, const kernels::Schedule& schedule,
                 const core::AttentionProblem& problem, int multiprocessors);

double steps_of_usual_item(const BackwardKernel& kernel, const kernels::Schedule& schedule,
                           const core::AttentionProblem& problem);

}  // namespace tilewise::cuda
