#include <atomic>
#include <utility>

#include "array_library.hpp"
#include "module.hpp"
#include "options.hpp"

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
  kSinks
};

std::atomic<std::uint64_t> completed_calls = 0;

AttentionTensors read_inputs(const ArrayLibrary& library, const nb::tuple& inputs) {
  return {.q = library.view(field(inputs, kQ), "q"),
          .k = library.view(field(inputs, kK), "k"),
          .v = library.view(field(inputs, kV), "v"),
          .q_offsets = library.optional_view(field(inputs, kQOffsets), "q_offsets"),
          .k_offsets = library.optional_view(field(inputs, kKOffsets), "k_offsets"),
          .key_lengths = library.optional_view(field(inputs, kKeyLengths), "key_lengths"),
          .bias = library.optional_view(field(inputs, kBias), "bias"),
          .mask = library.optional_view(field(inputs, kMask), "mask"),
          .alibi_slopes = library.optional_view(field(inputs, kAlibiSlopes), "alibi_slopes"),
          .sinks = library.optional_view(field(inputs, kSinks), "sinks")};
}

Output new_out(const ArrayLibrary& library, nb::handle q, const AttentionTensors& tensors,
               bool heads_outermost) {
  TensorView shape = tensors.q;
  if (shape.rank > 0 && shape.rank == tensors.v.rank) {
    shape.shape[shape.rank - 1] = tensors.v.shape[shape.rank - 1];
  }
  if (!heads_outermost) {
    return library.new_out(q, shape);
  }
  std::swap(shape.shape[1], shape.shape[2]);
  const nb::object out = library.new_out(q, shape).array.attr("swapaxes")(1, 2);
  return {out, library.view(out, "out")};
}

nb::tuple attention(const nb::tuple& description, const nb::tuple& inputs,
                    const nb::tuple& option_fields, nb::handle wants_lse) {
  const ArrayLibrary library(description);
  const AttentionOptions options = read_options(option_fields);
  AttentionTensors tensors = read_inputs(library, inputs);

  const nb::handle q = field(inputs, kQ);
  const Output out = new_out(library, q, tensors, wants_heads_outermost(option_fields));
  tensors.out = out.view;
  Output lse;
  if (nb::bool_(wants_lse)) {
    lse = library.new_lse(q, out.view);
    tensors.lse = lse.view;
  }

  Execution execution = library.execution(tensors.q.device);
  // PyTorch reuses freed memory only in stream order, so the kernel may outlive this reference.
  Output workspace;
  {
    const nb::gil_scoped_release unlocked;  // planning too: it may compile for seconds
    const AttentionPlan plan(tensors, options);
    execution.workspace_bytes = plan.workspace_bytes();
    if (execution.workspace_bytes > 0) {
      const nb::gil_scoped_acquire locked;
      workspace = library.new_workspace(q, execution.workspace_bytes);
      execution.workspace = workspace.view.data;
    }
    plan.run(tensors, execution);
  }
  completed_calls.fetch_add(1, std::memory_order_relaxed);
  return nb::make_tuple(out.array, lse.array);
}

}  // namespace

void bind_attention(nb::module_& module) {
  module.def("attention", attention, nb::arg(), nb::arg(), nb::arg(), nb::arg().none());
  module.def("call_count", [] { return completed_calls.load(std::memory_order_relaxed); });
}

}  // namespace tilewise::bindings
