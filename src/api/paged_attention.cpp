#include <tilewise/paged_attention.hpp>

#include "api/forward_plan.hpp"

namespace tilewise {

struct PagedAttentionPlan::State
    : ForwardPlan<PagedAttentionTensors, PagedAttentionOptions, cuda::PagedPlan> {
  using ForwardPlan::ForwardPlan;
};

PagedAttentionPlan::PagedAttentionPlan(const PagedAttentionTensors& tensors,
                                       const PagedAttentionOptions& options)
    : state_(std::make_shared<State>(tensors, options)) {}

std::size_t PagedAttentionPlan::workspace_bytes() const noexcept {
  return state_->workspace_bytes();
}

void PagedAttentionPlan::run(const PagedAttentionTensors& tensors,
                             const Execution& execution) const {
  state_->run(tensors, execution);
}

}  // namespace tilewise
