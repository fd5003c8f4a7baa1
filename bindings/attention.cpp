#include <utility>
#include <vector>

#include "array_library.hpp"
#include "module.hpp"
#include "options.hpp"
#include "running.hpp"

namespace tilewise::bindings {
namespace {

// The fields of tilewise._call.Inputs.
enum Field : std::size_t {
  kQ,
  kK,
  kV,
  kQOffsets,
  kKOffsets,
  kKeyLengths,
  kBias,
  kMask,
  kAlibiSlopes,
  kSinks,
  kDropoutSeed,
  kQScale,
  kKScale,
  kVScale,
  kBlockMask,
  kFullBlocks
};

// The fields of tilewise._call.Gradients.
enum GradientField : std::size_t {
  kDOut,
  kDLse,
  kDQ,
  kDK,
  kDV,
  kDBias,
  kDAlibiSlopes,
  kDSinks,
  kDParameters
};

std::vector<Parameter> read_parameters(const ArrayLibrary& library, const nb::tuple& options) {
  std::vector<Parameter> parameters;
  for (const nb::handle pair : variant_parameters(options)) {
    Parameter& parameter = parameters.emplace_back(nb::str(pair[0]).c_str());
    const nb::object value = pair[1];
    if (nb::isinstance<nb::float_>(value)) {
      parameter.value = nb::cast<double>(value);
    } else if (nb::isinstance<nb::int_>(value)) {
      parameter.value = nb::cast<int>(value);
    } else {
      parameter.value = library.view(value, parameter.name.c_str());
    }
  }
  return parameters;
}

std::vector<ParameterGradient> read_parameter_gradients(const ArrayLibrary& library,
                                                        nb::handle pairs) {
  std::vector<ParameterGradient> gradients;
  for (const nb::handle pair : pairs) {
    gradients.push_back({nb::str(pair[0]).c_str(), library.view(pair[1], "a gradient")});
  }
  return gradients;
}

AttentionTensors read_inputs(const ArrayLibrary& library, const nb::tuple& inputs,
                             const nb::tuple& options) {
  return {.q = library.view(field(inputs, kQ), "q"),
          .k = library.view(field(inputs, kK), "k"),
          .v = library.view(field(inputs, kV), "v"),
          .q_offsets = library.optional_view(field(inputs, kQOffsets), "q_offsets"),
          .k_offsets = library.optional_view(field(inputs, kKOffsets), "k_offsets"),
          .key_lengths = library.optional_view(field(inputs, kKeyLengths), "key_lengths"),
          .bias = library.optional_view(field(inputs, kBias), "bias"),
          .mask = library.optional_view(field(inputs, kMask), "mask"),
          .alibi_slopes = library.optional_view(field(inputs, kAlibiSlopes), "alibi_slopes"),
          .sinks = library.optional_view(field(inputs, kSinks), "sinks"),
          .dropout_seed = library.optional_view(field(inputs, kDropoutSeed), "dropout_seed"),
          .q_scale = library.optional_view(field(inputs, kQScale), "q_scale"),
          .k_scale = library.optional_view(field(inputs, kKScale), "k_scale"),
          .v_scale = library.optional_view(field(inputs, kVScale), "v_scale"),
          .block_mask = library.optional_view(field(inputs, kBlockMask), "block_mask"),
          .full_blocks = library.optional_view(field(inputs, kFullBlocks), "full_blocks"),
          .parameters = read_parameters(library, options)};
}

GradientTensors read_gradients(const ArrayLibrary& library, const nb::tuple& gradients) {
  return {
      .d_out = library.view(field(gradients, kDOut), "d_out"),
      .d_lse = library.optional_view(field(gradients, kDLse), "d_lse"),
      .dq = library.optional_view(field(gradients, kDQ), "dq"),
      .dk = library.optional_view(field(gradients, kDK), "dk"),
      .dv = library.optional_view(field(gradients, kDV), "dv"),
      .d_bias = library.optional_view(field(gradients, kDBias), "d_bias"),
      .d_alibi_slopes = library.optional_view(field(gradients, kDAlibiSlopes), "d_alibi_slopes"),
      .d_sinks = library.optional_view(field(gradients, kDSinks), "d_sinks"),
      .d_parameters = read_parameter_gradients(library, field(gradients, kDParameters))};
}

Output new_out(const ArrayLibrary& library, nb::handle q, const AttentionTensors& tensors,
               bool heads_outermost) {
  TensorView shape = out_shape(tensors.q, tensors.v);
  if (!heads_outermost) {
    return library.new_out(q, shape);
  }
  std::swap(shape.shape[1], shape.shape[2]);
  const nb::object out = library.new_out(q, shape).array.attr("swapaxes")(1, 2);
  return {out, library.view(out, "out")};
}

nb::tuple attention(const nb::tuple& description, const nb::tuple& inputs,
                    const nb::tuple& option_fields, nb::handle wants_lse, bool wants_state) {
  const ArrayLibrary library(description);
  const AttentionOptions options = read_options(option_fields);
  AttentionTensors tensors = read_inputs(library, inputs, option_fields);

  const nb::handle q = field(inputs, kQ);
  const Output out = new_out(library, q, tensors, wants_heads_outermost(option_fields));
  tensors.out = out.view;
  Output lse;
  if (nb::bool_(wants_lse)) {
    lse = library.new_lse(q, out.view);
    tensors.lse = lse.view;
  }
  Output state;
  if (wants_state) {
    state = library.new_state(q, out.view);
    tensors.state = state.view;
  }

  plan_and_run(
      library, q, tensors.q.device, [&] { return AttentionPlan(tensors, options); },
      [&](const AttentionPlan& plan, const Execution& execution) { plan.run(tensors, execution); });
  return nb::make_tuple(out.array, lse.array, state.array);
}

// The caller allocates the gradients that it wants.
void attention_backward(const nb::tuple& description, const nb::tuple& inputs,
                        const nb::tuple& option_fields, nb::handle out, nb::handle state,
                        const nb::tuple& gradient_fields, bool deterministic) {
  const ArrayLibrary library(description);
  const AttentionOptions options = read_options(option_fields);
  AttentionTensors tensors = read_inputs(library, inputs, option_fields);
  tensors.out = library.view(out, "out");
  tensors.state = library.view(state, "state");
  const GradientTensors gradients = read_gradients(library, gradient_fields);

  plan_and_run(
      library, field(inputs, kQ), tensors.q.device,
      [&] { return BackwardPlan(tensors, gradients, options, {.deterministic = deterministic}); },
      [&](const BackwardPlan& plan, const Execution& execution) {
        plan.run(tensors, gradients, execution);
      });
}

}  // namespace

void bind_attention(nb::module_& module) {
  module.def("attention", attention, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg());
  module.def("attention_backward", attention_backward);
  module.def("call_count", [] { return completed_calls.load(std::memory_order_relaxed); });
}

}  // namespace tilewise::bindings
