#include "call.hpp"

namespace tilewise::cpu_test {

Call::Call(DType type, const Sizes& sizes, Storage storage, unsigned seed)
    : type(type),
      sizes(sizes),
      storage(storage),
      random(seed),
      q(normal(type, {sizes.batch, sizes.queries, sizes.heads, sizes.dim})),
      k(normal(type, {sizes.batch, sizes.keys, sizes.kv_heads, sizes.dim})),
      v(normal(type, {sizes.batch, sizes.keys, sizes.kv_heads, sizes.value_dim})) {}

Call Call::probe(DType type, const Sizes& sizes) {
  Call call(type, sizes);
  call.q.fill(0);
  call.v.fill([](const Index& index) { return index[1] + 1; });
  return call;
}

Tensor Call::normal(DType element, const Shape& shape) {
  std::normal_distribution<double> distribution;
  Tensor tensor(element, shape, storage);
  tensor.fill([&](const Index& /*index*/) { return distribution(random); });
  return tensor;
}

Output Call::blank_output() const {
  const DType lse_type = type == DType::Float64 ? type : DType::Float32;
  return {Tensor(type, {sizes.batch, sizes.queries, sizes.heads, sizes.value_dim}, storage),
          Tensor(lse_type, {sizes.batch, sizes.heads, sizes.queries}, storage)};
}

AttentionTensors Call::tensors(const Output& output) const {
  const auto batched = [&](const Tensor& tensor) {
    return q_offsets ? tensor.view_without_batch() : tensor.view();
  };
  const auto if_given = [](const std::optional<Tensor>& tensor, const auto& view) {
    return tensor ? std::optional(std::invoke(view, *tensor)) : std::nullopt;
  };
  return {.q = batched(q),
          .k = batched(k),
          .v = batched(v),
          .out = batched(output.out),
          .lse = batched(output.lse),
          .q_offsets = if_given(q_offsets, &Tensor::view),
          .k_offsets = if_given(k_offsets, &Tensor::view),
          .key_lengths = if_given(key_lengths, &Tensor::view),
          .bias = if_given(bias, batched),
          .mask = if_given(mask, batched),
          .alibi_slopes = if_given(alibi_slopes, &Tensor::view),
          .sinks = if_given(sinks, &Tensor::view)};
}

Output Call::run(const Execution& execution) const {
  Output output = blank_output();
  const AttentionTensors views = tensors(output);
  plan(views, options).run(views, execution);
  return output;
}

Tensor vector_of(DType type, const std::vector<double>& values) {
  Tensor tensor(type, {std::ssize(values)});
  tensor.fill([&](const Index& index) { return values.at(index[0]); });
  return tensor;
}

}  // namespace tilewise::cpu_test
