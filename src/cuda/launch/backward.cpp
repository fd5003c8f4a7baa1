#include <tilewise/error.hpp>

#include "cuda/backend.hpp"

namespace tilewise::cuda {

BackwardPlan::BackwardPlan(const core::BackwardProblem&, int) {
  throw Unavailable("the CUDA back end has no backward pass");
}
std::size_t BackwardPlan::workspace_bytes() const { return 0; }
void BackwardPlan::run(const core::BackwardProblem&, const Execution&) const {}
void merge_backward(const core::MergeBackwardProblem&, int, const Execution&) {
  throw Unavailable("the CUDA back end has no backward pass");
}

}  // namespace tilewise::cuda
