#include <tilewise/attention.hpp>

#include "api/forward_plan.hpp"
#include "core/guard_bits.hpp"

namespace tilewise {

struct AttentionPlan::State : ForwardPlan<AttentionTensors, AttentionOptions, cuda::ForwardPlan> {
  using ForwardPlan::ForwardPlan;
};

AttentionPlan::AttentionPlan(const AttentionTensors& tensors, const AttentionOptions& options)
    : state_(std::make_shared<State>(tensors, options)) {}

std::size_t AttentionPlan::workspace_bytes() const noexcept { return state_->workspace_bytes(); }

void AttentionPlan::run(const AttentionTensors& tensors, const Execution& execution) const {
  state_->run(tensors, execution);
}

std::int64_t state_columns(DType type, std::int64_t value_dim) {
  return core::state_words(static_cast<core::Element>(type), value_dim);
}

}  // namespace tilewise
