#pragma once

#include <tilewise/execution.hpp>
#include <tilewise/tensor.hpp>

#include "core/batch.hpp"

namespace tilewise {

// What can be checked only when a plan runs: the workspace, and the values of offsets and lengths.
void check_run(const core::Batch& batch, Device device, const Execution& execution,
               std::size_t workspace_bytes, bool checks_gpu_lengths);

}  // namespace tilewise
