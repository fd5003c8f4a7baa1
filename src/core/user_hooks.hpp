// What a user's hooks are written against, on any back end. Each adds its own functions of Real.
#pragma once

#include "core/strided.hpp"
#include "core/user_variant.hpp"

// Those that every back end takes from its C library.
#define TILEWISE_LIBM_FUNCTIONS(each)                                                              \
  each(exp2) each(expm1) each(log) each(log2) each(log1p) each(erf) each(sqrt) each(sin) each(cos) \
      each(floor) each(ceil) each(trunc) each(rint)

namespace tilewise::user {

using core::Element;
using core::i64;
using core::u64;

inline constexpr float kInfinity = __builtin_bit_cast(float, 0x7f800000U);
inline constexpr float kNotANumber = __builtin_bit_cast(float, 0x7fc00000U);

// NOLINTBEGIN(misc-redundant-expression): only a NaN differs from itself.
template <class A, class B>
TILEWISE_INLINE auto min(A a, B b) {
  return a < b || a != a ? a : b;
}

template <class A, class B>
TILEWISE_INLINE auto max(A a, B b) {
  return a > b || a != a ? a : b;
}
// NOLINTEND(misc-redundant-expression)

TILEWISE_INLINE int abs(int x) { return x < 0 ? -x : x; }
TILEWISE_INLINE i64 abs(i64 x) { return x < 0 ? -x : x; }

// Hooks also run for positions that are hidden, so no divisor may trap.
template <class A, class B>
TILEWISE_INLINE auto floor_div(A a, B b) {
  const B divisor = b == 0 || b == -1 ? 1 : b;
  const auto rest = a % divisor;
  const auto quotient = a / divisor - (rest != 0 && (rest < 0) != (divisor < 0) ? 1 : 0);
  return divisor == b ? quotient : a * b;
}

template <class A, class B>
TILEWISE_INLINE auto floor_mod(A a, B b) {
  const B divisor = b == 0 || b == -1 ? 1 : b;
  const auto rest = a % divisor;
  return rest != 0 && (rest < 0) != (divisor < 0) ? rest + divisor : rest;
}

template <class T, bool kIsAdded>
struct SumOf {
  using Type = T;
};

template <class T>
struct SumOf<T, false> {
  using Type = void;
};

// A parameter that is a tensor. `Sum` is the type of its gradient, or void if none is added up.
// `Backend` has Real, read<Element>(data, row, column), add(address, amount) and add_last, which
// all of a warp's lanes call together.
template <class Backend, Element kType, int kRank, bool kHasUnitStride, class Sum>
class Tensor {
 public:
  using Real = typename Backend::Real;

  TILEWISE_INLINE explicit Tensor(const u64* words)
      : data_(__builtin_bit_cast(const void*, words[Word::kData])),
        gradient_(__builtin_bit_cast(Sum*, words[Word::kGradient])) {
    for (int dimension = 0; dimension < kRank; ++dimension) {
      sizes_[dimension] = static_cast<int>(words[Word::kDimensions + 2 * dimension]);
      strides_[dimension] = static_cast<i64>(words[Word::kDimensions + 2 * dimension + 1]);
    }
  }

  template <class... Index>
  TILEWISE_INLINE auto operator()(Index... indices) const {
    static_assert(sizeof...(Index) == kRank, "a tensor takes one index for each dimension");
    // Neighbouring scores mostly share a row, whose address is then worked out once.
    i64 row = 0;
    core::u32 column = 0;
    [[maybe_unused]] int dimension = 0;
    [[maybe_unused]] const auto step = [&](int index) {
      if (kHasUnitStride && dimension == kRank - 1) {
        column = index;
      } else {
        row += index * strides_[dimension];
      }
    };
    ((step(bounded(indices, dimension)), ++dimension), ...);
    return Backend::template read<kType>(data_, row, column);
  }

  // Neighbouring scores often add to the same element, and then share one atomic addition.
  template <class... Index>
  TILEWISE_INLINE void add_gradient(Real amount, Index... indices) {
    static_assert(sizeof...(Index) == kRank, "a tensor takes one index for each dimension");
    if constexpr (kIsSummed) {
      i64 offset = 0;
      [[maybe_unused]] int dimension = 0;
      ((offset = offset * sizes_[dimension] + bounded(indices, dimension), ++dimension), ...);
      const bool moves = offset != pending_offset_;
      if (moves && pending_ != 0) {
        Backend::add(gradient_ + pending_offset_, pending_);
      }
      pending_ = (moves ? 0 : pending_) + (counts_ ? amount : 0);
      pending_offset_ = offset;
    }
  }

  // Whether the score that comes next is one that adds to the gradient.
  TILEWISE_INLINE void begin_score(bool counts) { counts_ = counts; }

  TILEWISE_INLINE void flush() {
    if constexpr (kIsSummed) {
      Backend::add_last(gradient_ + pending_offset_, pending_);
      pending_ = 0;
    }
  }

 private:
  using Word = core::UserVariant;
  static constexpr bool kIsSummed = requires { sizeof(Sum[1]); };

  // A negative index counts from the end.
  template <class Index>
  [[nodiscard]] TILEWISE_INLINE int bounded(Index given, int dimension) const {
    const auto index = given | 0;  // which a Real cannot be
    using Wide = decltype(given | 0);
    const Wide size = sizes_[dimension];
    Wide wrapped = index;
    if constexpr (sizeof(Wide) == sizeof(core::u32)) {
      // Without its sign, a negative index is greater than its wrapped form: one instruction.
      const auto bits = static_cast<core::u32>(index);
      wrapped = static_cast<Wide>(core::lesser<core::u32>(bits + size, bits));
    } else if (index < 0) {
      wrapped += size;
    }
    return static_cast<int>(core::greater<Wide>(core::lesser<Wide>(wrapped, size - 1), 0));
  }

  const void* data_;
  Sum* gradient_;
  int sizes_[kRank + 1] = {};
  i64 strides_[kRank + 1] = {};
  i64 pending_offset_ = 0;
  Real pending_ = 0;
  bool counts_ = false;
};

// A hidden score's gradient is 0, and must stay so although the hook may give NaN there.
template <class Hooks, class Real>
TILEWISE_INLINE Real pass_back(Hooks& hooks, Real gradient, Real score, int batch, int head,
                               int query, int key) {
  const bool counts = gradient != 0;
  hooks.for_each_tensor([&](auto& tensor) { tensor.begin_score(counts); });
  const Real passed = hooks.gradient_of_score(gradient, score, batch, head, query, key);
  return counts ? passed : 0;
}

template <class Hooks>
TILEWISE_INLINE void flush(Hooks& hooks) {
  hooks.for_each_tensor([](auto& tensor) { tensor.flush(); });
}

}  // namespace tilewise::user
