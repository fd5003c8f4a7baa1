// An attention call that owns its tensors.
#pragma once

#include <optional>
#include <random>

#include <tilewise/tilewise.hpp>

#include "tensor.hpp"

namespace tilewise::cpu_test {

struct Sizes {
  int batch = 1;
  int queries = 1;
  int keys = 1;
  int heads = 1;
  int kv_heads = 1;
  int dim = 64;
  int value_dim = dim;
};

struct Output {
  Tensor out;
  Tensor lse;
  std::optional<Tensor> state = {};
};

struct Gradients {
  Tensor d_out;
  std::optional<Tensor> d_lse, dq, dk, dv, d_bias, d_alibi_slopes, d_sinks;
};

inline constexpr std::array kResultGradients = {
    std::pair("dq", &Gradients::dq),
    std::pair("dk", &Gradients::dk),
    std::pair("dv", &Gradients::dv),
    std::pair("d_bias", &Gradients::d_bias),
    std::pair("d_alibi_slopes", &Gradients::d_alibi_slopes),
    std::pair("d_sinks", &Gradients::d_sinks)};

// A packed call keeps a batch dimension of 1 here, which the library is not shown.
struct Call {
  // Q, K and V are random and normal.
  Call(DType type, const Sizes& sizes, Storage storage = Storage::Contiguous, unsigned seed = 0);

  // Q is 0 and V[j] is j + 1, so an output is the mean of j + 1 over the visible keys.
  static Call probe(DType type, const Sizes& sizes);

  Tensor normal(DType element, const Shape& shape);

  void drop(double chance, int seed);

  [[nodiscard]] Output blank_output() const;
  [[nodiscard]] AttentionTensors tensors(const Output& output) const;
  [[nodiscard]] Output run(const Execution& execution = {.threads = 1}) const;

  // Random and normal d_out and d_lse, and every gradient that the call has, full of NaN.
  [[nodiscard]] Gradients blank_gradients();
  // Runs both passes.
  [[nodiscard]] Gradients differentiate(Gradients gradients,
                                        const Execution& execution = {.threads = 1}) const;

  DType type;
  Sizes sizes;
  Storage storage;
  std::mt19937 random;
  Tensor q, k, v;
  std::optional<Tensor> q_offsets, k_offsets, key_lengths, bias, mask, alibi_slopes, sinks;
  std::optional<Tensor> dropout_seed;
  AttentionOptions options;
};

// Where one sequence lies in a call's tensors.
struct Span {
  std::int64_t sequence;
  std::int64_t batch;
  std::int64_t q_start;
  std::int64_t queries;
  std::int64_t k_start;
  std::int64_t keys;
};

std::vector<Span> spans_of(const Call& call);

Tensor vector_of(DType type, const std::vector<double>& values);

}  // namespace tilewise::cpu_test
