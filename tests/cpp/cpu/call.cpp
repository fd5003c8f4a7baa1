#include "call.hpp"

namespace tilewise::cpu_test {
namespace {

auto viewer_of(const Call& call) {
  return [packed = call.q_offsets.has_value()](const Tensor& tensor) {
    return packed ? tensor.view_without_batch() : tensor.view();
  };
}

template <class Function>
auto if_given(const std::optional<Tensor>& tensor, const Function& function) {
  return tensor ? std::optional(std::invoke(function, *tensor)) : std::nullopt;
}

}  // namespace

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

void Call::drop(double chance, int seed) {
  options.dropout = chance;
  dropout_seed = Tensor(DType::Int64, {1}, storage).fill(seed);
}

Output Call::blank_output() const {
  const DType lse_type = type == DType::Float64 ? type : DType::Float32;
  return {Tensor(type, {sizes.batch, sizes.queries, sizes.heads, sizes.value_dim}, storage),
          Tensor(lse_type, {sizes.batch, sizes.heads, sizes.queries}, storage)};
}

AttentionTensors Call::tensors(const Output& output) const {
  const auto batched = viewer_of(*this);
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
          .sinks = if_given(sinks, &Tensor::view),
          .dropout_seed = if_given(dropout_seed, &Tensor::view),
          .state = if_given(output.state, batched)};
}

Output Call::run(const Execution& execution) const {
  Output output = blank_output();
  const AttentionTensors views = tensors(output);
  plan(views, options).run(views, execution);
  return output;
}

Gradients Call::blank_gradients() {
  const auto like = [&](const Tensor& tensor) {
    return Tensor(tensor.type(), tensor.shape(), storage);
  };
  const Output output = blank_output();
  return {.d_out = normal(type, output.out.shape()),
          .d_lse = normal(output.lse.type(), output.lse.shape()),
          .dq = like(q),
          .dk = like(k),
          .dv = like(v),
          .d_bias = if_given(bias, like),
          .d_alibi_slopes = if_given(alibi_slopes, like),
          .d_sinks = if_given(sinks, like)};
}

Gradients Call::differentiate(Gradients gradients, const Execution& execution) const {
  Output output = blank_output();
  output.state = Tensor(output.lse.type(), {sizes.batch, sizes.heads, sizes.queries, 2}, storage);
  const AttentionTensors views = tensors(output);
  plan(views, options).run(views, execution);

  const auto batched = viewer_of(*this);
  const GradientTensors wanted{.d_out = batched(gradients.d_out),
                               .d_lse = if_given(gradients.d_lse, batched),
                               .dq = if_given(gradients.dq, batched),
                               .dk = if_given(gradients.dk, batched),
                               .dv = if_given(gradients.dv, batched),
                               .d_bias = if_given(gradients.d_bias, batched),
                               .d_alibi_slopes = if_given(gradients.d_alibi_slopes, &Tensor::view),
                               .d_sinks = if_given(gradients.d_sinks, &Tensor::view)};
  plan_backward(views, wanted, options).run(views, wanted, execution);
  return gradients;
}

std::vector<Span> spans_of(const Call& call) {
  const auto entry = [](const std::optional<Tensor>& tensor, std::int64_t index) {
    return static_cast<std::int64_t>(tensor.value().get({index}));
  };
  std::vector<Span> spans;
  const std::int64_t count = call.q_offsets ? call.q_offsets->size(0) - 1 : call.sizes.batch;
  for (std::int64_t index = 0; index < count; ++index) {
    Span span{index, index, 0, call.sizes.queries, 0, call.sizes.keys};
    if (call.q_offsets) {
      span.batch = 0;
      span.q_start = entry(call.q_offsets, index);
      span.queries = entry(call.q_offsets, index + 1) - span.q_start;
      span.k_start = entry(call.k_offsets, index);
      span.keys = entry(call.k_offsets, index + 1) - span.k_start;
    }
    if (call.key_lengths) {
      span.keys = entry(call.key_lengths, index);
    }
    spans.push_back(span);
  }
  return spans;
}

Tensor vector_of(DType type, const std::vector<double>& values) {
  Tensor tensor(type, {std::ssize(values)});
  tensor.fill([&](const Index& index) { return values.at(index[0]); });
  return tensor;
}

}  // namespace tilewise::cpu_test
