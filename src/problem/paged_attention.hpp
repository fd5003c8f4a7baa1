// These do what their namesakes in attention.hpp do.
#pragma once

#include <tilewise/paged_attention.hpp>

#include "core/problem.hpp"

namespace tilewise::problem {

void check(const PagedAttentionTensors& tensors, const PagedAttentionOptions& options);

void check_as_planned(const PagedAttentionTensors& tensors, const PagedAttentionTensors& planned);

core::AttentionProblem lower(const PagedAttentionTensors& tensors,
                             const PagedAttentionOptions& options);

}  // namespace tilewise::problem
