#include "cpu/forced.hpp"

#include <string>

#include <tilewise/error.hpp>

#include "problem/overrides.hpp"

namespace tilewise::cpu {

std::optional<int> forced(std::string_view name, Allowed allowed) {
  const std::optional<int> value = problem::Overrides::from_environment().find(name);
  if (value && (*value < allowed.low || *value > allowed.high || *value % allowed.step != 0)) {
    throw InvalidArgument("TILEWISE_FORCE has " + std::string(name) + "=" + std::to_string(*value) +
                          "; the CPU takes " + std::to_string(allowed.low) + " to " +
                          std::to_string(allowed.high) + " in steps of " +
                          std::to_string(allowed.step));
  }
  return value;
}

}  // namespace tilewise::cpu
