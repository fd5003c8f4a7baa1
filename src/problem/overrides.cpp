#include "problem/overrides.hpp"

#include <algorithm>
#include <array>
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

constexpr auto kNames = std::to_array<std::string_view>(
    {"architecture",  "blocks",       "cpu_block_panels", "cpu_narrow", "cpu_shares",
     "cpu_tile_keys", "decode_rows",  "dk_columns",       "dq_columns", "fused",
     "gather",        "grid",         "group_parts",      "ordered",    "pack",
     "paired",        "query_splits", "row_tiles",        "shared_kib", "shared_rows",
     "spare",         "splits",       "stages",           "tall",       "teams",
     "tile_keys",     "warpgroups"});

struct Entry {
  std::string_view name;
  int value = 0;
};

Entry take_entry(std::string_view& rest) {
  const std::string_view text = rest.substr(0, rest.find(','));
  rest.remove_prefix(std::min(rest.size(), text.size() + 1));
  Entry entry = {text.substr(0, text.find('='))};
  const std::string_view digits = text.substr(std::min(text.size(), entry.name.size() + 1));
  const auto parsed = std::from_chars(digits.begin(), digits.end(), entry.value);
  const bool is_sound =
      !entry.name.empty() && parsed.ec == std::errc() && parsed.ptr == digits.end();
  if (!text.empty() && !is_sound) {
    throw InvalidArgument("TILEWISE_FORCE has '" + std::string(text) + "'; expected name=integer");
  }
  return entry;
}

}  // namespace

Overrides Overrides::from_environment() {
  Overrides overrides;
  overrides.text_ = environment("TILEWISE_FORCE");
  // With a misspelt name, a test or a timing would take the usual path under another's label.
  for (std::string_view rest = overrides.text_; !rest.empty();) {
    const std::string_view name = take_entry(rest).name;
    if (!name.empty() && std::ranges::count(kNames, name) == 0) {
      throw InvalidArgument("TILEWISE_FORCE has '" + std::string(name) +
                            "', which names no setting");
    }
  }
  return overrides;
}

std::optional<int> Overrides::find(std::string_view name) const {
  for (std::string_view rest = text_; !rest.empty();) {
    if (const Entry entry = take_entry(rest); entry.name == name) {
      return entry.value;
    }
  }
  return std::nullopt;
}

bool checking_mode() {
  const std::string_view value = environment("TILEWISE_CHECK");
  return !value.empty() && value != "0";
}

}  // namespace tilewise::problem
