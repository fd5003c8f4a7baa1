#pragma once

#include "core/append.hpp"
#include "core/problem.hpp"

namespace tilewise::problem {

// Check the values of offsets, lengths, tables, slots and positions, which must be in host memory.
void check_indices(const core::AttentionProblem& problem);
void check_indices(const core::AppendProblem& problem);

}  // namespace tilewise::problem
