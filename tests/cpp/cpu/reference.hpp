// Attention by its definition, one row at a time, and the accuracy rule.
#pragma once

#include <gtest/gtest.h>

#include "call.hpp"

namespace tilewise::cpu_test {

class Reference {
 public:
  explicit Reference(const Call& call);

  // The error may be twice that of standard attention in the call's type, or two units of the
  // type's rounding if that is more. Float64 is held to 1e-12.
  [[nodiscard]] testing::AssertionResult accepts(const Output& output) const;

 private:
  std::vector<double> out_;
  std::vector<double> lse_;
  double out_tolerance_ = 1e-12;
  double lse_tolerance_ = 1e-12;
};

}  // namespace tilewise::cpu_test
