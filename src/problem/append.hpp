#pragma once

#include <tilewise/append.hpp>

#include "core/append.hpp"

namespace tilewise::problem {

// Checks everything that can be checked without reading a tensor's memory.
core::AppendProblem check(const AppendTensors& tensors, const AppendOptions& options);

}  // namespace tilewise::problem
