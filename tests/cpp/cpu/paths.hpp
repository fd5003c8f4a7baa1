// Forces the back end down each of its paths.
#pragma once

#include <gtest/gtest.h>

#include <array>
#include <cstdlib>
#include <functional>
#include <optional>
#include <string>

#include <tilewise/tensor.hpp>

#include "cpu/backend.hpp"

namespace tilewise::cpu_test {

class ScopedVariable {
 public:
  ScopedVariable(const char* name, const std::string& value) : name_(name) {
    if (const char* previous = std::getenv(name)) {
      previous_ = previous;
    }
    setenv(name, value.c_str(), 1);
  }
  ScopedVariable(const ScopedVariable&) = delete;
  ScopedVariable& operator=(const ScopedVariable&) = delete;
  ~ScopedVariable() { previous_ ? setenv(name_, previous_->c_str(), 1) : unsetenv(name_); }

 private:
  const char* name_;
  std::optional<std::string> previous_;
};

inline void on_every_instruction_set(const std::function<void()>& check) {
  int runs = 0;
  for (const cpu::InstructionSetStatus& set : cpu::instruction_sets()) {
    if (set.missing.empty()) {
      SCOPED_TRACE("TILEWISE_CPU_ISA=" + set.name);
      const ScopedVariable forced("TILEWISE_CPU_ISA", set.name);
      check();
      ++runs;
    }
  }
  EXPECT_GT(runs, 0);
}

inline void on_every_path(const std::function<void()>& check) {
  for (const std::string overrides :
       {"", "splits=3,cpu_tile_keys=64,cpu_block_panels=1,cpu_shares=2",
        "splits=8,cpu_tile_keys=256", "splits=1,cpu_narrow=0,cpu_shares=3"}) {
    SCOPED_TRACE("TILEWISE_FORCE=" + overrides);
    const ScopedVariable forced("TILEWISE_FORCE", overrides);
    on_every_instruction_set(check);
  }
}

// For tests that run once for each floating type.
inline auto every_type() {
  return testing::Values(DType::Float16, DType::BFloat16, DType::Float32, DType::Float64);
}

inline std::string type_name(const testing::TestParamInfo<DType>& info) {
  return std::array{"Float16", "BFloat16", "Float32", "Float64"}.at(static_cast<int>(info.param));
}

}  // namespace tilewise::cpu_test
