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

// The same rule for each gradient that is given. One that is exactly zero is measured against
// d_out.
class GradientReference {
 public:
  GradientReference(const Call& call, const Gradients& given);

  [[nodiscard]] testing::AssertionResult accepts(const Gradients& gradients) const;

 private:
  struct Expected {
    std::vector<double> values;
    double least = 0;
    double tolerance = 1e-12;
  };

  std::array<Expected, kResultGradients.size()> expected_;
};

// Whether dropout keeps the weight, straight from core::RandomStream.
bool is_kept(const Call& call, int sequence, int head, int query, int key);

}  // namespace tilewise::cpu_test
