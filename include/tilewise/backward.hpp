#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <vector>

#include <tilewise/attention.hpp>

namespace tilewise {

/// The gradients of one attention call. Each has the shape and type of the tensor it belongs to,
/// with any strides. Only the outputs that are given are computed; they are written, not added to.
struct GradientTensors {
  TensorView d_out = {};
  std::optional<TensorView> d_lse = {};  ///< Zero when empty.

  std::optional<TensorView> dq = {};
  std::optional<TensorView> dk = {};
  std::optional<TensorView> dv = {};
  std::optional<TensorView> d_bias = {};  ///< Summed over the dimensions in which bias has size 1.
  std::optional<TensorView> d_alibi_slopes = {};
  std::optional<TensorView> d_sinks = {};
  std::vector<ParameterGradient> d_parameters = {};
};

struct BackwardOptions {
  /// Equal inputs give equal bits, at some cost in time. A GPU refuses it with `d_parameters`.
  bool deterministic = false;
};

/// A checked backward call. `tensors` and `options` are the forward call's, whose `out` and `state`
/// are now inputs; its `lse` is not used. Immutable, cheap to copy, and usable from any thread.
class BackwardPlan {
 public:
  BackwardPlan(const AttentionTensors& tensors, const GradientTensors& gradients,
               const AttentionOptions& options = {}, const BackwardOptions& backward_options = {});

  /// How large `Execution::workspace` must be. Zero on the CPU.
  [[nodiscard]] std::size_t workspace_bytes() const noexcept;

  /// Like `AttentionPlan::run`.
  void run(const AttentionTensors& tensors, const GradientTensors& gradients,
           const Execution& execution = {}) const;

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

[[nodiscard]] inline BackwardPlan plan_backward(const AttentionTensors& tensors,
                                                const GradientTensors& gradients,
                                                const AttentionOptions& options = {},
                                                const BackwardOptions& backward_options = {}) {
  return {tensors, gradients, options, backward_options};
}

}  // namespace tilewise
