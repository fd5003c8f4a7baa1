#pragma once

#include <string>
#include <variant>

#include <tilewise/tensor.hpp>

namespace tilewise {

/// Attention of your own: the bodies of up to three C++ functions, which are compiled into the
/// kernels when a call is planned. An empty one is left out. docs/variants.md says what they may
/// use.
///
/// Each sees the integers `batch`, `head`, `query` and `key`, and the call's parameters by name.
struct Variant {
  /// Returns what becomes of `score`, which has been scaled, capped and biased.
  std::string score = {};
  /// For backward: from `score` and the `gradient` of what it became, returns its own gradient.
  std::string score_gradient = {};
  /// Returns whether the query sees the key.
  std::string visible = {};
};

/// A tensor or a number that a variant reads. Only a new name, type or rank compiles anything.
struct Parameter {
  std::string name;
  std::variant<TensorView, double, int> value;
};

/// Receives the sum of all that `score_gradient` gives to `name.add_gradient`.
struct ParameterGradient {
  std::string name;
  TensorView gradient;  ///< Contiguous Float32 or Float64, of the parameter's shape.
};

}  // namespace tilewise
