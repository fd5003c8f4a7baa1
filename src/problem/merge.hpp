#pragma once

#include <span>
#include <vector>

#include <tilewise/merge.hpp>

#include "core/problem.hpp"

namespace tilewise::problem {

struct CheckedMerge {
  core::MergeProblem problem;
  std::vector<core::Partial> parts;
};

CheckedMerge check(std::span<const PartialResult> parts, const PartialResult& result);

core::MergeBackwardProblem check(const PartialResult& part, const PartialResult& result,
                                 const PartialResult& d_result, const PartialResult& d_part);

}  // namespace tilewise::problem
