#pragma once

#include <span>
#include <string_view>

#include "cpu/kernels.hpp"

namespace tilewise::cpu {

struct InstructionSet {
  std::string_view name;
  std::string_view needs;  // the processor features that `supported` stands for
  bool supported = false;
  const KernelTable* kernels = nullptr;
  // For a user's variant. Its vectors must not be longer than the kernels'.
  int vector_bytes = 16;
  std::string_view compiler_flags = {};
};

// Best first. The last runs anywhere.
std::span<const InstructionSet> built_sets();

// The set that TILEWISE_CPU_ISA names, or else the best one that this processor runs.
const InstructionSet& select_set();

const Kernels& select_kernels(core::Element type);

}  // namespace tilewise::cpu
