#include "cpu/instruction_set.hpp"

#include <algorithm>
#include <cstdlib>
#include <string>

#include <tilewise/error.hpp>

#include "cpu/backend.hpp"

namespace tilewise::cpu {
namespace {

std::string_view forced_name() {
  const char* name = std::getenv("TILEWISE_CPU_ISA");
  return name == nullptr ? "" : name;
}

// Null when the forced name is unknown.
const InstructionSet* find_set(std::string_view forced) {
  const auto sets = built_sets();
  const auto found = std::ranges::find_if(sets, [&](const InstructionSet& set) {
    return forced.empty() ? set.supported : set.name == forced;
  });
  return found == sets.end() ? nullptr : &*found;
}

std::string why_missing(const InstructionSet& set) {
  return set.supported ? "" : "this processor lacks " + std::string(set.needs);
}

std::string supported_names() {
  std::string names;
  for (const InstructionSet& set : built_sets()) {
    if (set.supported) {
      names.append(names.empty() ? "" : ", ").append(set.name);
    }
  }
  return names;
}

}  // namespace

const InstructionSet& select_set() {
  const std::string_view forced = forced_name();
  const InstructionSet* set = find_set(forced);
  if (set == nullptr) {
    throw InvalidArgument("TILEWISE_CPU_ISA is '" + std::string(forced) + "'; expected one of " +
                          supported_names());
  }
  if (!set->supported) {
    throw Unavailable("TILEWISE_CPU_ISA is '" + std::string(forced) + "', but " +
                      why_missing(*set) + "; it runs " + supported_names());
  }
  return *set;
}

const Kernels& select_kernels(core::Element type) {
  const KernelTable& table = *select_set().kernels;
  return type == core::Element::Float64 ? table.double_precision : table.single_precision;
}

std::vector<InstructionSetStatus> instruction_sets() {
  const InstructionSet* selected = find_set(forced_name());
  std::vector<InstructionSetStatus> statuses;
  for (const InstructionSet& set : built_sets()) {
    statuses.push_back(
        {std::string(set.name), why_missing(set), &set == selected && set.supported});
  }
  return statuses;
}

}  // namespace tilewise::cpu
