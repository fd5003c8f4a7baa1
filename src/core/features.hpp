// The built-in parts of a variant; see variant.hpp for the hooks.
#pragma once

#include "core/variant.hpp"

namespace tilewise::core {

struct Softcap {
  static constexpr const char* kName = "Softcap";
  Constant cap;
  Constant inverse_cap;

  [[nodiscard]] TILEWISE_INLINE bool enabled() const { return cap.wide > 0; }

  template <class Math>
  [[nodiscard]] TILEWISE_INLINE typename Math::Real score(typename Math::Real value,
                                                          const Cell<Math>& /*cell*/) const {
    using Scalar = typename Math::Scalar;
    return cap.as<Scalar>() * Math::tanh(value * inverse_cap.as<Scalar>());
  }
};

struct Alibi {
  static constexpr const char* kName = "Alibi";
  Strided slopes;

  [[nodiscard]] TILEWISE_INLINE bool enabled() const { return slopes.data != nullptr; }

  template <class Math>
  [[nodiscard]] TILEWISE_INLINE typename Math::Scalar row_term(int batch, int head) const {
    return Math::load(slopes, slopes.index(batch, head));
  }

  template <class Math>
  [[nodiscard]] TILEWISE_INLINE typename Math::Real score(typename Math::Real value,
                                                          const Cell<Math>& cell) const {
    return value - cell.row_term * Math::abs(cell.distance);
  }
};

struct Bias {
  static constexpr const char* kName = "Bias";
  Strided operand;

  [[nodiscard]] TILEWISE_INLINE bool enabled() const { return operand.data != nullptr; }

  template <class Math>
  [[nodiscard]] TILEWISE_INLINE typename Math::Real score(typename Math::Real value,
                                                          const Cell<Math>& cell) const {
    return value + cell.operand;
  }
};

struct Mask {
  static constexpr const char* kName = "Mask";
  Strided operand;

  [[nodiscard]] TILEWISE_INLINE bool enabled() const { return operand.data != nullptr; }

  template <class Math>
  [[nodiscard]] TILEWISE_INLINE auto visible(const Cell<Math>& cell) const {
    return cell.operand != 0;
  }
};

struct Sinks {
  static constexpr const char* kName = "Sinks";
  Strided logits;

  [[nodiscard]] TILEWISE_INLINE bool enabled() const { return logits.data != nullptr; }

  template <class Math>
  [[nodiscard]] TILEWISE_INLINE typename Math::Scalar extra_logit(int batch, int head) const {
    return Math::load(logits, logits.index(batch, head));
  }
};

// The parameters of all parts, which apply in the order given.
template <class... Parts>
struct PartList : Parts... {
  template <class Part>
  [[nodiscard]] TILEWISE_INLINE const Part& get() const {
    return *this;
  }

  template <class Part>
  [[nodiscard]] TILEWISE_INLINE Part& get() {
    return *this;
  }

  template <class Visitor>
  TILEWISE_INLINE void for_each_enabled(const Visitor& visit) const {
    ((get<Parts>().enabled() ? visit(get<Parts>()) : void()), ...);
  }
};

using Features = PartList<Softcap, Alibi, Bias, Mask, Sinks>;

}  // namespace tilewise::core
