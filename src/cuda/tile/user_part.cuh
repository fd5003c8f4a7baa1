// Runs a user's hooks over a tile of scores in registers, as AppliedPart does a built-in part's.
#pragma once

#include "core/user_hooks.hpp"
#include "cuda/tile/variant.cuh"

namespace tilewise::user {

TILEWISE_INLINE float abs(float x) { return fabsf(x); }
TILEWISE_INLINE float exp(float x) { return expf(x); }
TILEWISE_INLINE float tanh(float x) { return tile::Math::tanh(x); }
TILEWISE_INLINE float divide(float a, float b) { return __fdiv_rn(a, b); }
TILEWISE_INLINE float pow(float a, float b) { return powf(a, b); }
TILEWISE_INLINE float fmod(float a, float b) { return fmodf(a, b); }

#define TILEWISE_FROM_LIBM(name) \
  TILEWISE_INLINE float name(float x) { return name##f(x); }
TILEWISE_LIBM_FUNCTIONS(TILEWISE_FROM_LIBM)
#undef TILEWISE_FROM_LIBM

struct GpuBackend {
  using Real = float;

  TILEWISE_INLINE static float number(u64 word) {
    return __uint_as_float(static_cast<core::u32>(word));
  }

  template <Element kType>
  TILEWISE_INLINE static auto read(const void* data, i64 row, core::u32 column) {
    const void* first =
        ptx::opaque(static_cast<const core::u8*>(data) + row * core::size_of(kType));
    if constexpr (kType == Element::Int32) {
      return __ldg(static_cast<const int*>(first) + column);
    } else if constexpr (kType == Element::Int64) {
      return __ldg(static_cast<const i64*>(first) + column);
    } else if constexpr (kType == Element::Bool) {
      return __ldg(static_cast<const core::u8*>(first) + column) != 0;
    } else {
      return tile::to_float<kType>(__ldg(static_cast<const tile::Stored<kType>*>(first) + column));
    }
  }

  template <class Sum>
  TILEWISE_INLINE static void add(Sum* address, float amount) {
    ptx::add_to_global(address, Sum{amount});
  }

  // Lanes that have the same address add once.
  template <class Sum>
  TILEWISE_INLINE static void add_last(Sum* address, float amount) {
#pragma unroll
    for (int distance = 1; distance < ptx::kWarpThreads; distance *= 2) {
      const auto own = reinterpret_cast<u64>(address);
      const float other = ptx::from_lane_xor(amount, distance);
      if (ptx::from_lane_xor(own, distance) == own) {
        amount = (ptx::lane() & distance) == 0 ? amount + other : 0;
      }
    }
    if (amount != 0) {
      add(address, amount);
    }
  }
};

}  // namespace tilewise::user

namespace tilewise::tile {

// Its base has no hook, and so does nothing in the steps that a user cannot change.
template <template <class, bool> class AnyHooks, PartConfig C, int kColumns>
class UserPart : public AppliedPart<core::UserVariant, PartConfig{}, kColumns> {
  using Hooks = AnyHooks<user::GpuBackend, C.gradient != GradientPath::None>;

 public:
  using Scores = Accumulator<kColumns>;
  static constexpr bool kTransformsScores = requires { &Hooks::changed_score; };
  static constexpr bool kHidesKeys = requires { &Hooks::is_visible; };

  TILEWISE_INLINE void begin(const core::AttentionProblem& /*problem*/, const ThreadRows& rows) {
    rows_ = rows;
  }

  TILEWISE_INLINE void apply(const core::Features& features, const u8* /*buffer*/, Scores& scores,
                             int first_column, bool is_masked) {
    Hooks hooks{features.get<core::UserVariant>().words};
    inputs_ = scores;
    if constexpr (kTransformsScores) {
      change_each(scores, first_column, [&](float score, int, int, auto... position) {
        return hooks.changed_score(score, position...);
      });
    }
    if constexpr (kHidesKeys) {
      if (is_masked) {
        hide(hooks, scores, first_column);
      }
    }
  }

  TILEWISE_INLINE void backpropagate(const core::Features& features, const Gradients& /*targets*/,
                                     const u8* /*buffer*/, Scores& gradients, int first_column) {
    if constexpr (kTransformsScores) {
      Hooks hooks{features.get<core::UserVariant>().words};
      change_each(gradients, first_column,
                  [&](float gradient, int half, int element, auto... position) {
                    // A row that does not exist repeats another, whose terms must count once.
                    const bool counts = C.gradient == GradientPath::None || rows_.exists[half];
                    return user::pass_back(hooks, counts ? gradient : 0.0F,
                                           inputs_.at(half, element), position...);
                  });
      user::flush(hooks);
    }
  }

 private:
  // Calls visit(batch, head, query, key) for one of the thread's scores.
  template <class Visitor>
  [[nodiscard]] TILEWISE_INLINE auto at_position(int first_column, int half, int element,
                                                 const Visitor& visit) const {
    const int row = rows_.index[half];
    const int column = first_column + fragment_column(ptx::lane(), 0) + fragment_column(0, element);
    __builtin_assume(row >= 0);
    __builtin_assume(column >= 0);
    return visit(rows_.batch, rows_.head[half], C.transposed ? column : row,
                 C.transposed ? row : column);
  }

  // Replaces each value by change(value, half, element, batch, head, query, key), along each row.
  template <class Change>
  TILEWISE_INLINE void change_each(Scores& values, int first_column, const Change& change) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int element = 0; element < Scores::kPerRow; ++element) {
        float& value = values.at(half, element);
        value = at_position(first_column, half, element, [&](auto... position) {
          return change(value, half, element, position...);
        });
      }
    }
  }

  // A loop gathers the answers as bits. Unrolled, its loads would all start at once, and spill.
  TILEWISE_INLINE void hide(Hooks& hooks, Scores& scores, int first_column) const {
    constexpr int kAtATime = Scores::kPerRow % 8 == 0 ? 8 : 4;
    u64 shown[2] = {};
#pragma unroll 1
    for (int first = Scores::kPerRow - kAtATime; first >= 0; first -= kAtATime) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        u32 bits = 0;
#pragma unroll
        for (int element = 0; element < kAtATime; ++element) {
          const bool is_shown =
              at_position(first_column + fragment_column(0, 2) * (first / 2), half, element,
                          [&](auto... position) { return hooks.is_visible(position...); });
          bits |= u32{is_shown} << element;
        }
        shown[half] = shown[half] << kAtATime | bits;
      }
    }
    scores.for_each([&](float& score, int half, int element) {
      score = (shown[half] >> element & 1) != 0 ? score : ptx::negative_infinity();
    });
  }

  // What no hook reads costs no register.
  ThreadRows rows_;
  Scores inputs_;
};

}  // namespace tilewise::tile
