#pragma once

#include <span>

#include <tilewise/execution.hpp>
#include <tilewise/tensor.hpp>

namespace tilewise {

/// Attention over some of the keys, laid out as `AttentionTensors::out` and `lse`.
struct PartialResult {
  TensorView out = {};
  TensorView lse = {};
};

/// Joins 1 to 256 results over disjoint keys into the result over all of them. A row whose LSE is
/// -inf adds nothing, whatever its output holds. `result` overlaps no part. Needs no workspace.
void merge(std::span<const PartialResult> parts, const PartialResult& result,
           const Execution& execution = {});

/// Writes the gradients of one of the parts that were merged into `result`. Its weight is
/// exp(its LSE - the result's), which in Float32 is good to about |LSE| * 6e-8.
void merge_backward(const PartialResult& part, const PartialResult& result,
                    const PartialResult& d_result, const PartialResult& d_part,
                    const Execution& execution = {});

}  // namespace tilewise
