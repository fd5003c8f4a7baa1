#pragma once

#include <optional>
#include <string_view>

namespace tilewise::problem {

// Tests and tuning force a choice with TILEWISE_FORCE="splits=3,tile_keys=64". It is read when a
// call is planned, and is not part of the supported interface.
class Overrides {
 public:
  static Overrides from_environment();

  [[nodiscard]] std::optional<int> find(std::string_view name) const;

  [[nodiscard]] bool flag(std::string_view name, bool otherwise) const {
    return find(name).value_or(otherwise ? 1 : 0) != 0;
  }

 private:
  std::string_view text_;
};

// TILEWISE_CHECK=1: offsets, lengths and other indices on a GPU are copied back and checked.
bool checking_mode();

}  // namespace tilewise::problem
