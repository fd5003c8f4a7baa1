#include "reference.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

namespace tilewise::cpu_test {
namespace {

using std::int64_t;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

struct Span {
  int64_t sequence;
  int64_t batch;
  int64_t q_start;
  int64_t queries;
  int64_t k_start;
  int64_t keys;
};

std::vector<Span> spans_of(const Call& call) {
  const auto entry = [](const std::optional<Tensor>& tensor, int64_t index) {
    return static_cast<int64_t>(tensor.value().get({index}));
  };
  std::vector<Span> spans;
  const int64_t count = call.q_offsets ? call.q_offsets->size(0) - 1 : call.sizes.batch;
  for (int64_t index = 0; index < count; ++index) {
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

// Sums are taken in Real. Scores, probabilities and outputs are stored in `type`.
template <class Real>
class Attention {
 public:
  Attention(const Call& call, DType type)
      : call_(call), type_(type), q_(call.q.values()), k_(call.k.values()), v_(call.v.values()) {
    const Sizes& sizes = call.sizes;
    lse.resize(int64_t{sizes.batch} * sizes.heads * sizes.queries);
    out.resize(lse.size() * sizes.value_dim);
    for (const Span& span : spans_of(call)) {
      for (int64_t head = 0; head < sizes.heads; ++head) {
        for (int64_t query = 0; query < span.queries; ++query) {
          compute_row(span, head, query);
        }
      }
    }
  }

  std::vector<double> out;
  std::vector<double> lse;

 private:
  [[nodiscard]] Real stored(double value) const { return static_cast<Real>(rounded(value, type_)); }

  [[nodiscard]] int64_t q_row(const Span& span, int64_t head, int64_t query) const {
    return (span.batch * call_.sizes.queries + span.q_start + query) * call_.sizes.heads + head;
  }

  [[nodiscard]] int64_t k_row(const Span& span, int64_t head, int64_t key) const {
    const Sizes& sizes = call_.sizes;
    return (span.batch * sizes.keys + span.k_start + key) * sizes.kv_heads +
           head / (sizes.heads / sizes.kv_heads);
  }

  [[nodiscard]] Real score(const Span& span, int64_t head, int64_t query, int64_t key) const {
    const AttentionOptions& options = call_.options;
    const int64_t shift = options.alignment == Alignment::TopLeft ? 0 : span.keys - span.queries;
    const int64_t ahead = key - (query + shift);
    const Index cell{span.batch, head, span.q_start + query, span.k_start + key};
    if ((options.causal && ahead > 0) || ahead > options.window_right.value_or(ahead) ||
        -ahead > options.window_left.value_or(-ahead) ||
        (call_.mask && call_.mask->get(cell) == 0)) {
      return -std::numeric_limits<Real>::infinity();
    }
    const int dim = call_.sizes.dim;
    const double* q = q_.data() + q_row(span, head, query) * dim;
    const double* k = k_.data() + k_row(span, head, key) * dim;
    Real product = 0;
    for (int column = 0; column < dim; ++column) {
      product += static_cast<Real>(q[column]) * static_cast<Real>(k[column]);
    }
    Real value = stored(product * options.scale.value_or(1 / std::sqrt(dim)));
    if (options.softcap) {
      value = stored(*options.softcap * stored(std::tanh(stored(value / *options.softcap))));
    }
    if (const auto& slopes = call_.alibi_slopes) {
      const double slope =
          slopes->get(slopes->rank() == 1 ? Index{head} : Index{span.sequence, head});
      value = stored(value - stored(slope * static_cast<double>(std::abs(ahead))));
    }
    return call_.bias ? stored(value + call_.bias->get(cell)) : value;
  }

  void compute_row(const Span& span, int64_t head, int64_t query) {
    const Sizes& sizes = call_.sizes;
    std::vector<Real> logits;
    logits.reserve(span.keys + 1);
    for (int64_t key = 0; key < span.keys; ++key) {
      logits.push_back(score(span, head, query, key));
    }
    logits.push_back(static_cast<Real>(call_.sinks ? call_.sinks->get({head}) : -kInfinity));
    const Real max = *std::ranges::max_element(logits);
    double& row_lse = lse[(span.batch * sizes.heads + head) * sizes.queries + span.q_start + query];
    if (max == -kInfinity) {
      row_lse = -kInfinity;
      return;
    }
    double sum = 0;
    for (Real& logit : logits) {
      logit = std::exp(logit - max);
      sum += logit;
    }
    row_lse = max + std::log(static_cast<Real>(sum));

    std::vector<Real> row(sizes.value_dim);
    for (int64_t key = 0; key < span.keys; ++key) {
      const Real probability = stored(logits[key] / static_cast<Real>(sum));
      const double* v = v_.data() + k_row(span, head, key) * sizes.value_dim;
      Real* sums = row.data();
      for (int column = 0; probability != 0 && column < sizes.value_dim; ++column) {
        sums[column] += probability * static_cast<Real>(v[column]);
      }
    }
    std::ranges::transform(row, out.begin() + q_row(span, head, query) * sizes.value_dim,
                           [&](Real value) { return stored(value); });
  }

  const Call& call_;
  DType type_;
  std::vector<double> q_, k_, v_;
};

// ‖actual - exact‖ / ‖exact‖, where no exact value counts as less than `least`. It is NaN if the
// two disagree about what is finite.
double relative_error(const std::vector<double>& actual, const std::vector<double>& exact,
                      double least = 0) {
  double error = 0;
  double norm = 0;
  for (std::size_t index = 0; index < exact.size(); ++index) {
    if (std::isfinite(exact[index]) && std::isfinite(actual.at(index))) {
      error += std::pow(actual[index] - exact[index], 2);
      norm += std::pow(std::max(std::abs(exact[index]), least), 2);
    } else if (actual.at(index) != exact[index]) {
      return std::nan("");
    }
  }
  return error == 0 ? 0 : std::sqrt(error / norm);
}

// A logarithm near 0 has no relative accuracy: its absolute error is the sum's relative one.
double log_error(const std::vector<double>& actual, const std::vector<double>& exact) {
  return relative_error(actual, exact, 1);
}

// Standard attention that overflows earns no allowance.
double tolerance(double standard_error, DType type) {
  return 2 * std::fmax(standard_error, epsilon(type) / 2);
}

}  // namespace

Reference::Reference(const Call& call) {
  const Attention<double> exact(call, DType::Float64);
  out_ = exact.out;
  lse_ = exact.lse;
  if (call.type == DType::Float64) {
    return;
  }
  // The LSE is FP32 for all three narrower types, and is held to FP32's standard.
  const Attention<float> single(call, DType::Float32);
  lse_tolerance_ = tolerance(log_error(single.lse, lse_), DType::Float32);
  const auto standard =
      call.type == DType::Float32 ? single.out : Attention<float>(call, call.type).out;
  out_tolerance_ = tolerance(relative_error(standard, out_), call.type);
}

testing::AssertionResult Reference::accepts(const Output& output) const {
  const double out_error = relative_error(output.out.values(), out_);
  const double lse_error = log_error(output.lse.values(), lse_);
  return testing::AssertionResult(out_error <= out_tolerance_ && lse_error <= lse_tolerance_)
         << "output error " << out_error << " (allowed " << out_tolerance_ << "), LSE error "
         << lse_error << " (allowed " << lse_tolerance_ << ")";
}

}  // namespace tilewise::cpu_test
