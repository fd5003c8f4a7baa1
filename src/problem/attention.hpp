#pragma once

#include <string_view>

#include <tilewise/attention.hpp>

#include "core/problem.hpp"

namespace tilewise::problem {

// Checks everything that can be checked without reading a tensor's memory.
void check(const AttentionTensors& tensors, const AttentionOptions& options);

// The parts of `check` that do not depend on how the keys are stored.
void check_head_groups(const TensorView& q, std::string_view k_name, const TensorView& k);
void check_outputs_and_options(const AttentionTensors& tensors, const AttentionOptions& options);

// Refuses FP8, for which `what` cannot be had.
void check_has_backward(const AttentionTensors& tensors, const AttentionOptions& options,
                        std::string_view what);

// Checks that `tensors` differ from `planned` only in their addresses.
void check_as_planned(const AttentionTensors& tensors, const AttentionTensors& planned);

// Takes checked arguments.
core::AttentionProblem lower(const AttentionTensors& tensors, const AttentionOptions& options);

}  // namespace tilewise::problem
