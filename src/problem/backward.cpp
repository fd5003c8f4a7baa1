#include "problem/backward.hpp"

#include <array>

#include "problem/argument.hpp"
#include "problem/attention.hpp"
#include "problem/user_variant.hpp"

namespace tilewise::problem {
namespace {

constexpr std::array kOptionalGradients = {
    std::pair("d_lse", &GradientTensors::d_lse),
    std::pair("dq", &GradientTensors::dq),
    std::pair("dk", &GradientTensors::dk),
    std::pair("dv", &GradientTensors::dv),
    std::pair("d_bias", &GradientTensors::d_bias),
    std::pair("d_alibi_slopes", &GradientTensors::d_alibi_slopes),
    std::pair("d_sinks", &GradientTensors::d_sinks)};

void check_gradient(std::string_view name, const std::optional<TensorView>& gradient,
                    std::string_view input_name, const std::optional<TensorView>& input) {
  if (!gradient) {
    return;
  }
  if (!input) {
    fail(name, " was asked for, but the forward call had no ", input_name);
  }
  Argument(name, *gradient, input->device).is_like(input_name, *input).is_writable();
}

core::Strided lowered(const std::optional<TensorView>& view,
                      core::Strided (*layout)(const TensorView&)) {
  return view && has_elements(*view) ? layout(*view) : core::Strided{};
}

}  // namespace

void check(const AttentionTensors& tensors, const GradientTensors& gradients,
           const AttentionOptions& options) {
  check_has_backward(tensors, options, "gradients were asked for");
  check(tensors, options);
  if (!tensors.state) {
    fail("state was not given; backward needs the one that the forward call wrote");
  }
  Argument("d_out", gradients.d_out, tensors.q.device).is_like("out", tensors.out);
  if (gradients.d_lse) {
    TensorView lse = *tensors.state;
    --lse.rank;
    Argument("d_lse", *gradients.d_lse, tensors.q.device).is_like("the LSE", lse);
  }
  check_gradient("dq", gradients.dq, "q", tensors.q);
  check_gradient("dk", gradients.dk, "k", tensors.k);
  check_gradient("dv", gradients.dv, "v", tensors.v);
  check_gradient("d_bias", gradients.d_bias, "bias", tensors.bias);
  check_gradient("d_alibi_slopes", gradients.d_alibi_slopes, "alibi_slopes", tensors.alibi_slopes);
  check_gradient("d_sinks", gradients.d_sinks, "sinks", tensors.sinks);
  check_variant_gradients(tensors, options.variant, gradients.d_parameters);
}

void check_as_planned(const GradientTensors& gradients, const GradientTensors& planned) {
  const Device device = planned.d_out.device;
  check_layout("d_out", gradients.d_out, planned.d_out, device);
  for (const auto& [name, member] : kOptionalGradients) {
    check_layout(name, gradients.*member, planned.*member, device);
  }
  check_as_planned(gradients.d_parameters, planned.d_parameters, device);
}

core::BackwardProblem lower(const AttentionTensors& tensors, const GradientTensors& gradients,
                            const AttentionOptions& options,
                            const BackwardOptions& backward_options) {
  core::BackwardProblem problem = {.forward = lower(tensors, options),
                                   .d_out = rows_then_heads(gradients.d_out),
                                   .d_lse = lowered(gradients.d_lse, heads_then_rows),
                                   .dq = lowered(gradients.dq, rows_then_heads),
                                   .dk = lowered(gradients.dk, rows_then_heads),
                                   .dv = lowered(gradients.dv, rows_then_heads),
                                   .d_features = {},
                                   .deterministic = backward_options.deterministic};
  problem.d_features.of<core::Bias>() = lowered(gradients.d_bias, score_shaped);
  problem.d_features.of<core::Alibi>() = lowered(gradients.d_alibi_slopes, per_head);
  problem.d_features.of<core::Sinks>() = lowered(gradients.d_sinks, per_head);
  problem.forward.features.get<core::UserVariant>() =
      user_variant_of(tensors, options.variant, gradients.d_parameters);
  return problem;
}

}  // namespace tilewise::problem
