#include <tilewise/error.hpp>

#include "cpu/backend.hpp"

namespace tilewise::cpu {

void backward(const core::BackwardProblem& /*problem*/, const Execution& /*execution*/) {
  throw Unavailable("the CPU back end has no backward pass");
}

void merge_backward(const core::MergeBackwardProblem& /*problem*/, const Execution& /*execution*/) {
  throw Unavailable("the CPU back end has no backward pass");
}

}  // namespace tilewise::cpu
