#include "reference.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "core/philox.hpp"

namespace tilewise::cpu_test {
namespace {

using std::int64_t;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

// Sums are taken in Real. Scores, probabilities and outputs are stored in `type`.
template <class Real>
class Attention {
 public:
  Attention(const Call& call, DType type, const Gradients* given = nullptr)
      : call_(call),
        type_(type),
        given_(given),
        q_(call.q.values()),
        k_(call.k.values()),
        v_(call.v.values()) {
    if (given != nullptr) {
      d_out_ = given->d_out.values();
      dq_.resize(q_.size());
      dk_.resize(k_.size());
      dv_.resize(v_.size());
      d_bias_.resize(call.bias ? call.bias->values().size() : 0);
      d_slopes_.resize(call.alibi_slopes ? call.alibi_slopes->values().size() : 0);
      d_sinks_.resize(call.sizes.heads);
    }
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

  // Counted as in kResultGradients.
  [[nodiscard]] std::vector<double> gradient(std::size_t index, DType type) const {
    const std::vector<Real>& sums =
        *std::array{&dq_, &dk_, &dv_, &d_bias_, &d_slopes_, &d_sinks_}.at(index);
    std::vector<double> values(sums.size());
    std::ranges::transform(sums, values.begin(),
                           [&](Real sum) { return rounded(stored(sum), type); });
    return values;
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

  [[nodiscard]] double scale() const {
    return call_.options.scale.value_or(1 / std::sqrt(call_.sizes.dim));
  }

  [[nodiscard]] int64_t distance(const Span& span, int64_t query, int64_t key) const {
    const bool top_left = call_.options.alignment == Alignment::TopLeft;
    return key - query - (top_left ? 0 : span.keys - span.queries);
  }

  [[nodiscard]] static Index slope_index(const Tensor& slopes, const Span& span, int64_t head) {
    return slopes.rank() == 1 ? Index{head} : Index{span.sequence, head};
  }

  [[nodiscard]] static Real dot(const double* a, const double* b, int count) {
    Real sum = 0;
    for (int column = 0; column < count; ++column) {
      sum += static_cast<Real>(a[column]) * static_cast<Real>(b[column]);
    }
    return sum;
  }

  static void add_scaled(Real factor, const double* row, int count, Real* sums) {
    for (int column = 0; factor != 0 && column < count; ++column) {
      sums[column] += factor * static_cast<Real>(row[column]);
    }
  }

  [[nodiscard]] Real scaled_product(const Span& span, int64_t head, int64_t query,
                                    int64_t key) const {
    const int dim = call_.sizes.dim;
    return stored(dot(&q_[q_row(span, head, query) * dim], &k_[k_row(span, head, key) * dim], dim) *
                  scale());
  }

  [[nodiscard]] Real dropped(Real value, const Span& span, int64_t head, int64_t query,
                             int64_t key) const {
    if (call_.options.dropout == 0) {
      return value;
    }
    const bool kept = is_kept(call_, static_cast<int>(span.sequence), static_cast<int>(head),
                              static_cast<int>(query), static_cast<int>(key));
    return kept ? stored(value / (1 - call_.options.dropout)) : 0;
  }

  [[nodiscard]] Real score(const Span& span, int64_t head, int64_t query, int64_t key) const {
    const AttentionOptions& options = call_.options;
    const int64_t ahead = distance(span, query, key);
    const Index cell{span.batch, head, span.q_start + query, span.k_start + key};
    if ((options.causal && ahead > 0) || ahead > options.window_right.value_or(ahead) ||
        -ahead > options.window_left.value_or(-ahead) ||
        (call_.mask && call_.mask->get(cell) == 0)) {
      return -std::numeric_limits<Real>::infinity();
    }
    Real value = scaled_product(span, head, query, key);
    if (options.softcap) {
      value = stored(*options.softcap * stored(std::tanh(stored(value / *options.softcap))));
    }
    if (const auto& slopes = call_.alibi_slopes) {
      const double slope = slopes->get(slope_index(*slopes, span, head));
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

    for (Real& logit : logits) {
      logit = stored(logit / static_cast<Real>(sum));
    }
    if (given_ != nullptr) {
      return differentiate_row(span, head, query, logits);
    }

    std::vector<Real> row(sizes.value_dim);
    for (int64_t key = 0; key < span.keys; ++key) {
      add_scaled(dropped(logits[key], span, head, query, key),
                 &v_[k_row(span, head, key) * sizes.value_dim], sizes.value_dim, row.data());
    }
    std::ranges::transform(row, out.begin() + q_row(span, head, query) * sizes.value_dim,
                           [&](Real value) { return stored(value); });
  }

  // The last weight is the sink's.
  void differentiate_row(const Span& span, int64_t head, int64_t query,
                         const std::vector<Real>& weights) {
    const int columns = call_.sizes.value_dim;
    const double* d_out = &d_out_[q_row(span, head, query) * columns];
    std::vector<Real> d_weights(span.keys);
    Real mean = 0;
    for (int64_t key = 0; key < span.keys; ++key) {
      if (weights[key] != 0) {
        const int64_t at = k_row(span, head, key) * columns;
        add_scaled(dropped(weights[key], span, head, query, key), d_out, columns, &dv_[at]);
        d_weights[key] = dropped(stored(dot(d_out, &v_[at], columns)), span, head, query, key);
        mean += weights[key] * d_weights[key];
      }
    }
    if (given_->d_lse) {
      mean -= static_cast<Real>(given_->d_lse->get({span.batch, head, span.q_start + query}));
    }
    d_sinks_[head] += stored(-weights.back() * mean);
    for (int64_t key = 0; key < span.keys; ++key) {
      if (weights[key] != 0) {
        differentiate_score(span, head, query, key, stored(weights[key] * (d_weights[key] - mean)));
      }
    }
  }

  void differentiate_score(const Span& span, int64_t head, int64_t query, int64_t key,
                           Real gradient) {
    if (const auto& bias = call_.bias) {
      d_bias_[flat(*bias, {span.batch, head, span.q_start + query, span.k_start + key})] +=
          gradient;
    }
    if (const auto& slopes = call_.alibi_slopes) {
      d_slopes_[flat(*slopes, slope_index(*slopes, span, head))] -=
          stored(gradient * static_cast<Real>(std::abs(distance(span, query, key))));
    }
    if (const auto& cap = call_.options.softcap) {
      const Real tanh = stored(std::tanh(stored(scaled_product(span, head, query, key) / *cap)));
      gradient = stored(gradient * (1 - tanh * tanh));
    }
    gradient = stored(gradient * scale());
    const int dim = call_.sizes.dim;
    const int64_t q_at = q_row(span, head, query) * dim;
    const int64_t k_at = k_row(span, head, key) * dim;
    add_scaled(gradient, &k_[k_at], dim, &dq_[q_at]);
    add_scaled(gradient, &q_[q_at], dim, &dk_[k_at]);
  }

  static int64_t flat(const Tensor& tensor, const Index& index) {
    int64_t at = 0;
    for (int dimension = 0; dimension < tensor.rank(); ++dimension) {
      at = at * tensor.size(dimension) + (tensor.size(dimension) == 1 ? 0 : index.at(dimension));
    }
    return at;
  }

  const Call& call_;
  DType type_;
  const Gradients* given_;  // with them, gradients are computed in place of the output
  std::vector<double> q_, k_, v_, d_out_;
  std::vector<Real> dq_, dk_, dv_, d_bias_, d_slopes_, d_sinks_;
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

double norm_of(const std::vector<double>& values) {
  return std::sqrt(std::inner_product(values.begin(), values.end(), values.begin(), 0.0));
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

GradientReference::GradientReference(const Call& call, const Gradients& given) {
  const Attention<double> exact(call, DType::Float64, &given);
  std::optional<Attention<float>> standard;
  if (call.type != DType::Float64) {
    standard.emplace(call, call.type, &given);
  }
  for (std::size_t index = 0; index < expected_.size(); ++index) {
    const std::optional<Tensor>& tensor = given.*kResultGradients.at(index).second;
    if (!tensor) {
      continue;
    }
    Expected& expected = expected_.at(index);
    expected.values = exact.gradient(index, DType::Float64);
    if (norm_of(expected.values) == 0) {
      expected.least = norm_of(given.d_out.values()) / std::sqrt(expected.values.size());
    }
    const DType type = tensor->type();
    if (standard || type != DType::Float64) {
      const auto values = standard ? standard->gradient(index, type) : exact.gradient(index, type);
      expected.tolerance = tolerance(relative_error(values, expected.values, expected.least),
                                     epsilon(type) > epsilon(call.type) ? type : call.type);
    }
  }
}

testing::AssertionResult GradientReference::accepts(const Gradients& gradients) const {
  for (std::size_t index = 0; index < expected_.size(); ++index) {
    const auto& [name, member] = kResultGradients.at(index);
    if (const std::optional<Tensor>& tensor = gradients.*member) {
      const Expected& expected = expected_.at(index);
      const double error = relative_error(tensor->values(), expected.values, expected.least);
      if (!(error <= expected.tolerance)) {
        return testing::AssertionFailure()
               << name << " of " << expected.values.size() << " elements has error " << error
               << " (allowed " << expected.tolerance << ")";
      }
    }
  }
  return testing::AssertionSuccess();
}

bool is_kept(const Call& call, int sequence, int head, int query, int key) {
  const auto seed = static_cast<int64_t>(call.dropout_seed.value().get({}));
  const core::WordPair words =
      core::RandomStream::of(seed, sequence, head).draw(query & ~8, key & ~8);
  const core::u32 word = (query & 8) == 0 ? words.first : words.second;
  return ((key & 8) == 0 ? word & 0xffff : word >> 16) >= std::round(call.options.dropout * 65536);
}

}  // namespace tilewise::cpu_test
