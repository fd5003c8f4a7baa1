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

// What an uncut choice would take if its work were spread evenly. It is quick to find.
class LeastTime {
 public:
  LeastTime(const BackwardChoice& uncut, const core::AttentionProblem& problem,
            const Hardware& hardware);

  [[nodiscard]] double with(const KeyCuts& cuts) const;

 private:
  const core::AttentionProblem& problem_;
  double uncut_;
  double for_each_cut_ = 0;
};

// Of the whole call.
double time_of(const BackwardChoice& choice, const core::AttentionProblem& problem,
               const Hardware& hardware);

}  // namespace tilewise::cuda
