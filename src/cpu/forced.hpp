#pragma once

#include <optional>
#include <string_view>

namespace tilewise::cpu {

struct Allowed {
  int low;
  int high;
  int step = 1;
};

// The value that TILEWISE_FORCE gives `name`.
std::optional<int> forced(std::string_view name, Allowed allowed);

inline int forced_or(std::string_view name, Allowed allowed, int chosen) {
  return forced(name, allowed).value_or(chosen);
}

}  // namespace tilewise::cpu
