#pragma once

#include <span>

#include <tilewise/attention.hpp>

#include "core/problem.hpp"

namespace tilewise::problem {

// Checks everything that can be checked without reading a tensor's memory.
void check(const AttentionTensors& tensors, const AttentionOptions& options);

// Checks that `tensors` differ from `planned` only in their addresses.
void check_as_planned(const AttentionTensors& tensors, const AttentionTensors& planned);

// Takes checked arguments.
core::AttentionProblem lower(const AttentionTensors& tensors, const AttentionOptions& options);

}  // namespace tilewise::problem
