// What the rest of the library may ask of the CPU back end.
#pragma once

#include <span>
#include <string>
#include <vector>

#include <tilewise/execution.hpp>

#include "core/append.hpp"
#include "core/problem.hpp"

namespace tilewise::cpu {

struct InstructionSetStatus {
  std::string name;     // as TILEWISE_CPU_ISA takes it
  std::string missing;  // why this processor cannot run it; empty when it can
  bool selected = false;
};

// Those built into this library, best first.
std::vector<InstructionSetStatus> instruction_sets();

// So that `forward` and `backward` need not. The problem has a user variant.
void compile_variant(const core::AttentionProblem& problem);

void forward(const core::AttentionProblem& given, const Execution& execution);

void backward(const core::BackwardProblem& problem, const Execution& execution);

void merge_backward(const core::MergeBackwardProblem& problem, const Execution& execution);

void merge(const core::MergeProblem& problem, std::span<const core::Partial> parts,
           const Execution& execution);

void append(const core::AppendProblem& problem, const Execution& execution);

}  // namespace tilewise::cpu
