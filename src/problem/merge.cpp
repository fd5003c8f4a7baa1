#include "problem/merge.hpp"

#include <array>

#include "problem/argument.hpp"

namespace tilewise::problem {
namespace {

core::Partial check_part(const std::string& name, const PartialResult& part,
                         const TensorView& first) {
  const bool packed = first.rank == 3;
  const std::array out_shape = {size_from_end(first, 4), size_from_end(first, 3),
                                size_from_end(first, 2), size_from_end(first, 1)};
  const std::array lse_shape = {out_shape[0], out_shape[2], out_shape[1]};
  Argument(name + "'s out", part.out, first.device)
      .has_type_of("part 0's out", first)
      .has_shape({out_shape, "queries, heads, value_dim", packed});
  Argument(name + "'s lse", part.lse, first.device)
      .has_type({lse_type(first.dtype)})
      .has_shape({lse_shape, "heads, queries", packed});
  return {rows_then_heads(part.out), heads_then_rows(part.lse)};
}

}  // namespace

CheckedMerge check(std::span<const PartialResult> parts, const PartialResult& result) {
  if (parts.empty() || parts.size() > core::kMaxMergedParts) {
    fail("merge was given ", parts.size(), " parts; expected 1 to ", core::kMaxMergedParts);
  }
  const TensorView& first = parts.front().out;
  Argument("part 0's out", first, first.device).is_floating();
  if (first.rank < 3) {
    fail("part 0's out has shape ", list_of(shape_of(first)),
         "; expected (batch, queries, heads, value_dim), or 3 dimensions when packed");
  }
  Argument("part 0's out", first, first.device).has_usable_head_dim();

  CheckedMerge checked;
  for (const PartialResult& part : parts) {
    const std::string name = "part " + std::to_string(checked.parts.size());
    checked.parts.push_back(check_part(name, part, first));
  }
  checked.problem = {.batches = static_cast<int>(size_from_end(first, 4)),
                     .rows = static_cast<int>(size_from_end(first, 3)),
                     .heads = static_cast<int>(size_from_end(first, 2)),
                     .value_dim = static_cast<int>(size_from_end(first, 1)),
                     .result = check_part("the result", result, first)};
  Argument("the result's out", result.out, first.device).is_writable();
  Argument("the result's lse", result.lse, first.device).is_writable();
  return checked;
}

core::MergeBackwardProblem check(const PartialResult& part, const PartialResult& result,
                                 const PartialResult& d_result, const PartialResult& d_part) {
  const CheckedMerge forward = check({&part, 1}, result);
  const core::MergeBackwardProblem problem = {forward.problem, forward.parts.front(),
                                              check_part("d_result", d_result, part.out),
                                              check_part("d_part", d_part, part.out)};
  Argument("d_part's out", d_part.out, part.out.device).is_writable();
  Argument("d_part's lse", d_part.lse, part.out.device).is_writable();
  return problem;
}

}  // namespace tilewise::problem
