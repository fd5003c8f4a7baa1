#pragma once

#include <cstddef>
#include <cstdint>

#include <tilewise/execution.hpp>

#include "cuda/driver/gpu.hpp"
#include "cuda/kernels/parameters.hpp"
#include "cuda/launch/forward_choice.hpp"

namespace tilewise::cuda {

// The workspace of a forward kernel starts with its counter of claimed work.
inline constexpr std::size_t kCounterBytes = 16;

std::uint64_t forward_addresses(const core::AttentionProblem& problem);

struct ForwardKernels {
  const Kernel* attend = nullptr;
  const Kernel* clear_counter = nullptr;  // null unless blocks claim their work
};

ForwardKernels load_forward(const Gpu& gpu, const ForwardChoice& choice);

// Fills in the schedule, the tensor maps and the counter. The caller holds a ContextScope.
void launch_forward(const ForwardKernels& loaded, const ForwardChoice& choice,
                    kernels::ForwardParameters& parameters, const Execution& execution);

}  // namespace tilewise::cuda
