// The built-in parts of a variant; see variant.hpp for the hooks.
#pragma once

#include "core/philox.hpp"
#include "core/user_variant.hpp"
#include "core/variant.hpp"

namespace tilewise::core {

// What the stored queries, keys or values of each head of each sequence are to be multiplied by.
struct HeadScales {
  Strided scales;
  int group_size = 1;  // query heads for each scale

  [[nodiscard]] TILEWISE_INLINE bool enabled() const { return scales.data != nullptr; }

  template <class Math>
  [[nodiscard]] TILEWISE_INLINE typename Math::Scalar of_query_head(int batch, int head) const {
    return Math::load(scales, scales.index(batch, head / group_size));
  }
};

struct ScoreScales : HeadScales {
  template <class Math>
  [[nodiscard]] TILEWISE_INLINE typename Math::Scalar row_term(int batch, int head) const {
    return of_query_head<Math>(batch, head);
  }

  template <class Math>
  [[nodiscard]] TILEWISE_INLINE typename Math::Real score(typename Math::Real value,
                                                          const Cell<Math>& cell) const {
    return value * cell.row_term;
  }
};

struct QueryScale : ScoreScales {
  static constexpr const char* kName = "QueryScale";
};

struct KeyScale : ScoreScales {
  static constexpr const char* kName = "KeyScale";
};

struct ValueScale : HeadScales {
  static constexpr const char* kName = "ValueScale";

  template <class Math>
  [[nodiscard]] TILEWISE_INLINE typename Math::Scalar value_scale(int batch, int head) const {
    return of_query_head<Math>(batch, head);
  }
};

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

  template <class Math>
  [[nodiscard]] TILEWISE_INLINE typename Math::Real score_gradient(
      typename Math::Real gradient, typename Math::Real value, const Cell<Math>& /*cell*/) const {
    const auto saturation = Math::tanh(value * inverse_cap.as<typename Math::Scalar>());
    return gradient * (1 - saturation * saturation);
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

  template <class Math>
  [[nodiscard]] TILEWISE_INLINE typename Math::Real row_term_gradient(
      typename Math::Real gradient, const Cell<Math>& cell) const {
    return -gradient * Math::abs(cell.distance);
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

  template <class Math>
  [[nodiscard]] TILEWISE_INLINE typename Math::Real operand_gradient(
      typename Math::Real gradient, const Cell<Math>& /*cell*/) const {
    return gradient;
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

// Which of the tokens drafted together each of them sees.
struct TreeMask {
  static constexpr const char* kName = "TreeMask";
  Strided operand;
  int new_keys = 0;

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

struct Dropout {
  static constexpr const char* kName = "Dropout";
  const void* seed = nullptr;  // 64 bits
  Constant gain;
  u32 threshold = 0;  // at most 65,535

  [[nodiscard]] TILEWISE_INLINE bool enabled() const { return seed != nullptr; }

  [[nodiscard]] TILEWISE_INLINE RandomStream random_stream(int batch, int head) const {
    return RandomStream::of(load_unaligned<u64>(seed), batch, head);
  }
};

// Where the gradient of a part's tensor goes: its row term, operand or extra logit. It is summed
// over each dimension whose stride is 0, and null when not wanted.
template <class Part>
struct GradientOf {
  Strided destination;
};

// The parameters of all parts, which apply in the order given.
template <class... Parts>
struct PartList : Parts... {
  struct Gradients : GradientOf<Parts>... {
    template <class Part>
    [[nodiscard]] TILEWISE_INLINE const Strided& of() const {
      return GradientOf<Part>::destination;
    }

    template <class Part>
    [[nodiscard]] TILEWISE_INLINE Strided& of() {
      return GradientOf<Part>::destination;
    }
  };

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

using Features = PartList<QueryScale, KeyScale, Softcap, Alibi, Bias, UserVariant, Mask, TreeMask,
                          Sinks, Dropout, ValueScale>;

}  // namespace tilewise::core
