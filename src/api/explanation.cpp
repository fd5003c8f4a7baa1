#include "api/explanation.hpp"

#include <algorithm>
#include <array>

#include "problem/argument.hpp"
#include "problem/attention.hpp"
#include "problem/backward.hpp"
#include "problem/paged_attention.hpp"

namespace tilewise::diagnostics {
namespace {

using core::i64;
using Shape = std::initializer_list<std::int64_t>;

// Makes views that have no memory: checks and planners look at an address, never through it.
class Views {
 public:
  explicit Views(const CallSketch& call) : call_(call) {}

  [[nodiscard]] bool has(std::string_view feature) const {
    return std::ranges::count(call_.features, feature) > 0;
  }

  TensorView make(DType type, Shape shape) {
    constexpr double kMostElements = 0x1p56;
    double elements = 1;
    for (const i64 size : shape) {
      elements *= static_cast<double>(size);
    }
    if (elements > kMostElements) {
      problem::fail("a tensor of this call would have ", elements, " elements");
    }
    return TensorView::contiguous(&addresses_.at(made_++), type, shape, {DeviceKind::Cuda});
  }

  std::optional<TensorView> make_for(std::string_view feature, DType type, Shape shape) {
    return has(feature) ? std::optional(make(type, shape)) : std::nullopt;
  }

  [[nodiscard]] DType output_type() const {
    return call_.dtype == DType::Float8E4M3 ? DType::BFloat16 : call_.dtype;
  }

  template <class Tensors, class Options>
  void fill_what_pages_share(Tensors& tensors, Options& options) {
    tensors.q = make(call_.dtype, {call_.batch, call_.queries, call_.heads, call_.head_dim});
    tensors.out = make(output_type(), {call_.batch, call_.queries, call_.heads, call_.value_dim});
    tensors.alibi_slopes = make_for("alibi", DType::Float32, {call_.heads});
    tensors.sinks = make_for("sinks", DType::Float32, {call_.heads});
    options.causal = call_.causal;
    options.window_left = call_.window_left;
    options.window_right = call_.window_right;
    options.softcap = has("softcap") ? std::optional(50.0) : std::nullopt;
    options.allow_tf32 = has("tf32");
  }

 private:
  struct alignas(16) Address {};

  const CallSketch& call_;
  std::array<Address, 16> addresses_ = {};
  std::size_t made_ = 0;
};

double visible_pairs(const CallSketch& call, const core::Band& band) {
  i64 pairs = 0;
  for (int query = 0; query < call.queries; ++query) {
    pairs += band.keys({0, call.queries, 0, call.keys}, query).size();
  }
  return static_cast<double>(pairs) * call.batch * call.heads;
}

void explain_dense(const CallSketch& call, Explanation& into) {
  Views views(call);
  AttentionTensors tensors;
  AttentionOptions options;
  views.fill_what_pages_share(tensors, options);
  tensors.k = views.make(call.dtype, {call.batch, call.keys, call.kv_heads, call.head_dim});
  tensors.v = views.make(call.dtype, {call.batch, call.keys, call.kv_heads, call.value_dim});
  tensors.bias =
      views.make_for("bias", views.output_type(), {1, call.heads, call.queries, call.keys});
  tensors.mask = views.make_for("mask", DType::Bool, {1, 1, call.queries, call.keys});
  tensors.dropout_seed = views.make_for("dropout", DType::Int64, {1});
  tensors.state = views.make_for(
      "backward", DType::Float32,
      {call.batch, call.heads, call.queries, state_columns(call.dtype, call.value_dim)});
  options.dropout = views.has("dropout") ? 0.1 : 0;
  options.quantize = views.has("quantize");

  problem::check(tensors, options);
  const core::AttentionProblem problem = problem::lower(tensors, options);
  into.visible_pairs = visible_pairs(call, problem.band);
  into.forward = cuda::account_for(problem, into.hardware);
  if (views.has("backward")) {
    const GradientTensors gradients = {
        .d_out = tensors.out, .dq = tensors.q, .dk = tensors.k, .dv = tensors.v};
    problem::check(tensors, gradients, options);
    into.backward = cuda::account_for(
        problem::lower(tensors, gradients, options, {views.has("deterministic")}), into.hardware);
  }
}

void explain_paged(const CallSketch& call, Explanation& into) {
  if (call.keys > core::kMaxLength) {  // a real call has its lengths in a tensor
    problem::fail("a sequence has ", call.keys, " keys; expected at most ", core::kMaxLength);
  }
  Views views(call);
  PagedAttentionTensors tensors;
  PagedAttentionOptions options;
  views.fill_what_pages_share(tensors, options);
  const DType type = views.has("float8") ? DType::Float8E4M3 : call.dtype;
  const i64 columns = core::ceil_div<i64>(call.keys, call.page_size);
  const auto pages = [&](int dim) {
    return views.make(type, {call.batch * columns, call.page_size, call.kv_heads, dim});
  };
  tensors.k_pages = pages(call.head_dim);
  tensors.v_pages = views.has("latent") ? tensors.k_pages : pages(call.value_dim);
  tensors.v_pages.shape.back() = call.value_dim;
  tensors.k_scale = tensors.v_scale = views.make_for("float8", DType::Float32, {call.kv_heads});
  tensors.block_table = views.make(DType::Int32, {call.batch, columns});
  tensors.key_lengths = views.make(DType::Int32, {call.batch});
  options.batch_invariant = views.has("batch_invariant");

  problem::check(tensors, options);
  const core::AttentionProblem problem = problem::lower(tensors, options);
  into.visible_pairs = visible_pairs(call, problem.band);
  into.forward = cuda::account_for_pages(problem, call.keys, into.hardware);
}

}  // namespace

Explanation explain(const CallSketch& call, const std::string& architecture) {
  if (std::min({call.batch, call.queries, call.keys, call.heads}) < 1) {
    problem::fail("a call with no rows or no keys has no tiles to explain");
  }
  Explanation explanation;
  explanation.hardware = cuda::hardware_for(architecture);
  (call.page_size > 0 ? explain_paged : explain_dense)(call, explanation);
  return explanation;
}

}  // namespace tilewise::diagnostics
