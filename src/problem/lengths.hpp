#pragma once

#include "core/batch.hpp"

namespace tilewise::problem {

// Checks the values of a batch's offsets and key lengths, which must be in host memory.
void check_lengths(const core::Batch& batch);

}  // namespace tilewise::problem
