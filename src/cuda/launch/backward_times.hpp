// Rough times of Hopper's backward kernels, in nanoseconds. The constants are fitted to an H100.
#pragma once

#include "cuda/launch/backward_choice.hpp"

namespace tilewise::cuda {

// Of each query that a key-major pass streams, or each key of a query-major one.
core::i64 streamed_bytes(const kernels::BackwardShape& shape);

// The time of all its items together.
double work_of(const BackwardPass& pass, const core::AttentionProblem& problem);

// For a key-major schedule whose items are counted.
double steps_of_usual_item(const BackwardKernel& kernel, const kernels::Schedule& schedule,
                           const core::AttentionProblem& problem);

double bytes_of_shares(const KeyCuts& cuts, const core::AttentionProblem& problem);

// No relay or wider section brings the call's time below this, which is quick to find.
double least_time_of(const BackwardChoice& choice, const core::AttentionProblem& problem,
                     const Hardware& hardware);

// Of the whole call.
double time_of(const BackwardChoice& choice, const core::AttentionProblem& problem,
               const Hardware& hardware);

}  // namespace tilewise::cuda
