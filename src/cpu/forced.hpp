#pragma once

#include <string_view>

namespace tilewise::cpu {

struct Allowed {
  int low;
  int high;
  int step = 1;
};

// The value that TILEWISE_FORCE gives `name`, or else `chosen`.
int forced_or(std::string_view name, Allowed allowed, int chosen);

}  // namespace tilewise::cpu
