// What can be checked only when a call runs: the workspace, and the values of its indices.
#pragma once

#include <tilewise/execution.hpp>
#include <tilewise/paged_attention.hpp>
#include <tilewise/tensor.hpp>

#include "core/append.hpp"
#include "core/problem.hpp"

namespace tilewise {

void check_run(const core::AttentionProblem& problem, Device device, const Execution& execution,
               std::size_t workspace_bytes, bool checks_gpu_indices);

void check_run(const core::AppendProblem& problem, Device device, const Execution& execution);

// Every check that planning and running the call would make, for a caller that appends first.
void check_ahead(const PagedAttentionTensors& tensors, const PagedAttentionOptions& options,
                 const Execution& execution);

}  // namespace tilewise
