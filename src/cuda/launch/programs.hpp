// The few lines of source that instantiate each kernel. A name determines its program.
#pragma once

#include <string>

#include "cuda/launch/forward_choice.hpp"
#include "jit/compiler.hpp"

namespace tilewise::cuda {

// Joins the splits that this forward kernel leaves.
struct CombineKernel {
  const ForwardKernel& forward;
};

// A parameter block is copied whole, so few parts get a small one.
inline constexpr int kFewMergedParts = 8;

struct MergeKernel {
  core::Element type;
  int capacity;
};

// The name is also the entry point's, so profilers show it.
std::string name_of(const ForwardKernel& kernel);
std::string name_of(const CombineKernel& kernel);
std::string name_of(const MergeKernel& kernel);

jit::Program program_of(const ForwardKernel& kernel);
jit::Program program_of(const CombineKernel& kernel);
jit::Program program_of(const MergeKernel& kernel);

}  // namespace tilewise::cuda
