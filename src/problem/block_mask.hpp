#pragma once

#include <tilewise/attention.hpp>

#include "core/problem.hpp"

namespace tilewise::problem {

// Q and K have been checked.
void check_block_mask(const AttentionTensors& tensors, const AttentionOptions& options);

core::BlockMap block_map_of(const AttentionTensors& tensors, const AttentionOptions& options);

// Reads the offsets of packed sequences.
void check_blocks_cover(const core::AttentionProblem& problem);

}  // namespace tilewise::problem
