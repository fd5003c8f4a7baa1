#pragma once

#include <vector>

#include <tilewise/execution.hpp>

#include "core/problem.hpp"

namespace tilewise::cpu {

// A problem with what this back end adds to it: the summary of its mask, and its compiled hooks.
class PreparedProblem {
 public:
  PreparedProblem(const core::AttentionProblem& problem, const Execution& execution);
  PreparedProblem(const PreparedProblem&) = delete;
  PreparedProblem& operator=(const PreparedProblem&) = delete;

  [[nodiscard]] const core::AttentionProblem& get() const { return problem_; }

 private:
  core::AttentionProblem problem_;
  std::vector<core::u8> mask_blocks_;
};

}  // namespace tilewise::cpu
