#include "api/run_checks.hpp"
#include "array_library.hpp"
#include "module.hpp"
#include "options.hpp"
#include "running.hpp"

namespace tilewise::bindings {
namespace {

// Reads a tuple's arrays one after another.
class Fields {
 public:
  Fields(const ArrayLibrary& library, const nb::tuple& arrays)
      : library_(library), arrays_(arrays) {}

  TensorView required(const char* name) { return library_.view(field(arrays_, next_++), name); }
  std::optional<TensorView> optional(const char* name) {
    return library_.optional_view(field(arrays_, next_++), name);
  }

 private:
  const ArrayLibrary& library_;
  const nb::tuple& arrays_;
  std::size_t next_ = 0;
};

// In the order of tilewise._call.PagedInputs.
PagedAttentionTensors read_paged_inputs(Fields fields) {
  return {.q = fields.required("q"),
          .k_pages = fields.required("k_pages"),
          .v_pages = fields.required("v_pages"),
          .block_table = fields.optional("block_table"),
          .key_lengths = fields.optional("key_lengths"),
          .key_starts = fields.optional("key_starts"),
          .q_offsets = fields.optional("q_offsets"),
          .k_scale = fields.optional("k_scale"),
          .v_scale = fields.optional("v_scale"),
          .alibi_slopes = fields.optional("alibi_slopes"),
          .sinks = fields.optional("sinks"),
          .tree_mask = fields.optional("tree_mask"),
          .shared_prefixes = fields.optional("shared_prefixes"),
          .q_scale = fields.optional("q_scale")};
}

// In the order of tilewise._call.AppendInputs.
AppendTensors read_append_inputs(Fields fields) {
  return {.k = fields.required("k"),
          .v = fields.optional("v").value_or(TensorView{}),
          .k_pages = fields.required("k_pages"),
          .v_pages = fields.optional("v_pages").value_or(TensorView{}),
          .slots = fields.optional("slots"),
          .key_lengths = fields.optional("key_lengths"),
          .block_table = fields.optional("block_table"),
          .offsets = fields.optional("offsets"),
          .k_scale = fields.optional("k_scale"),
          .v_scale = fields.optional("v_scale"),
          .rotary_cos = fields.optional("rotary_cos"),
          .rotary_sin = fields.optional("rotary_sin"),
          .positions = fields.optional("positions"),
          .q = fields.optional("q")};
}

nb::tuple paged_attention(const nb::tuple& description, const nb::tuple& inputs,
                          const nb::tuple& option_fields, nb::handle wants_lse,
                          nb::handle given_out) {
  const ArrayLibrary library(description);
  const PagedAttentionOptions options = read_paged_options(option_fields);
  PagedAttentionTensors tensors = read_paged_inputs({library, inputs});

  const nb::handle q = field(inputs, 0);
  const Output out = given_out.is_none()
                         ? library.new_out(q, out_shape(tensors.q, tensors.v_pages))
                         : Output{nb::borrow(given_out), library.view(given_out, "out")};
  tensors.out = out.view;
  Output lse;
  if (nb::bool_(wants_lse)) {
    lse = library.new_lse(q, tensors.q);
    tensors.lse = lse.view;
  }

  plan_and_run(
      library, q, tensors.q.device, [&] { return PagedAttentionPlan(tensors, options); },
      [&](const PagedAttentionPlan& plan, const Execution& execution) {
        plan.run(tensors, execution);
      });
  return nb::make_tuple(out.array, lse.array);
}

void check_paged_attention(const nb::tuple& description, const nb::tuple& inputs,
                           const nb::tuple& option_fields) {
  const ArrayLibrary library(description);
  PagedAttentionTensors tensors = read_paged_inputs({library, inputs});
  // Nothing is written, so a view that passes for an output is enough.
  tensors.out = out_shape(tensors.q, tensors.v_pages);
  tensors.out.strides.fill(1);
  check_ahead(tensors, read_paged_options(option_fields), library.execution(tensors.q.device));
}

// Returns the rotated queries, or None.
nb::object append_rows(const nb::tuple& description, const nb::tuple& inputs, bool interleaved,
                       bool queries_advance) {
  const ArrayLibrary library(description);
  AppendTensors tensors = read_append_inputs({library, inputs});
  Output q_out;
  if (tensors.q) {
    q_out = library.new_out(field(inputs, 0), *tensors.q);
    tensors.q_out = q_out.view;
  }
  const Execution execution = library.execution(tensors.k.device);
  {
    const nb::gil_scoped_release unlocked;
    append(tensors, {.rotary_interleaved = interleaved, .queries_advance = queries_advance},
           execution);
  }
  return q_out.array;
}

}  // namespace

void bind_paged(nb::module_& module) {
  module.def("paged_attention", paged_attention, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(),
             nb::arg().none());
  module.def("check_paged_attention", check_paged_attention);
  module.def("append", append_rows);
}

}  // namespace tilewise::bindings
