#include "problem/overrides.hpp"

#include <charconv>
#include <cstdlib>
#include <string>

#include <tilewise/error.hpp>

namespace tilewise::problem {
namespace {

std::string_view environment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

}  // namespace

Overrides Overrides::from_environment() {
  Overrides overrides;
  overrides.text_ = environment("TILEWISE_FORCE");
  return overrides;
}

std::optional<int> Overrides::find(std::string_view name) const {
  for (std::string_view rest = text_; !rest.empty();) {
    const std::string_view entry = rest.substr(0, rest.find(','));
    rest.remove_prefix(std::min(rest.size(), entry.size() + 1));
    if (!entry.starts_with(name) || !entry.substr(name.size()).starts_with('=')) {
      continue;
    }
    int value = 0;
    const char* end = entry.data() + entry.size();
    const auto parsed = std::from_chars(entry.data() + name.size() + 1, end, value);
    if (parsed.ec != std::errc() || parsed.ptr != end) {
      throw InvalidArgument("TILEWISE_FORCE has '" + std::string(entry) +
                            "'; expected name=integer");
    }
    return value;
  }
  return std::nullopt;
}

bool checking_mode() {
  const std::string_view value = environment("TILEWISE_CHECK");
  return !value.empty() && value != "0";
}

}  // namespace tilewise::problem
