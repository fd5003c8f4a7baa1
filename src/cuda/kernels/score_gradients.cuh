// What a backward pass does between its products, for 16 rows and kColumns of each tile's columns.
// BackwardShape says what rows and columns are.
#pragma once

#include "cuda/kernels/backward_shape.hpp"
#include "cuda/kernels/query_values.cuh"
#include "cuda/kernels/visit.cuh"
#include "cuda/tile/softmax.cuh"

namespace tilewise::kernels {

template <auto C, class Variant>
class ScoreGradients {
 public:
  static constexpr int kColumns = C.score_columns();
  using Scores = tile::Accumulator<kColumns>;

  // Where a warp is in the walk, and what shared memory holds for it there.
  struct Place {
    int first_column;
    const float* arrays;
    const core::u8* operands;
    bool is_masked;
  };

  // The columns that each of a thread's two rows sees, or is seen by.
  struct Visible {
    core::Range of[2];
  };

  TILEWISE_INLINE static Visible visible_from(const core::Band& band,
                                              const tile::ThreadRows& rows) {
    return {{visible_from(band, rows, 0), visible_from(band, rows, 1)}};
  }

  TILEWISE_INLINE void begin_head(const BackwardParameters& parameters, tile::ThreadRows rows,
                                  int head, core::i64 first_query_tile) {
    const core::AttentionProblem& problem = parameters.problem.forward;
    rows.head[0] = rows.head[1] = head;
    if constexpr (!C.key_major) {
      queries_.begin(parameters.tiles, first_query_tile, rows);
    }
    variant_.begin(problem, rows);
    variant_.begin_gradient(parameters.problem.d_features, rows);
  }

  TILEWISE_INLINE void end_head() { variant_.end_gradient(); }

  TILEWISE_INLINE void fetch(const core::Features& features, core::u8* operands, int first_column,
                             bool is_masked) const {
    variant_.fetch(features, operands, first_column, is_masked);
  }

  // Weights are rebuilt in steps: `transform`, hiding, `subtract_huge` and `exponentiate`.
  TILEWISE_INLINE void transform(const core::AttentionProblem& problem, const Place& place,
                                 Scores& scores) {
    if constexpr (kScalesFirst) {
      scores.scale_rows({problem.scale.narrow, problem.scale.narrow});
    }
    variant_.apply(problem.features, place.operands, scores, place.first_column, place.is_masked);
  }

  // `member` counts among the query heads of a group.
  TILEWISE_INLINE static void hide_blocks(const core::AttentionProblem& problem,
                                          tile::ThreadRows rows, int member, const Place& place,
                                          Scores& scores) {
    rows.head[0] = rows.head[1] += member;
    hide_unlisted<C.key_major>(scores, problem.blocks, rows, place.first_column);
  }

  [[nodiscard]] TILEWISE_INLINE bool has_huge(const Place& place) const {
    return ptx::kFullPrecision || queries_.any_is_huge(place.arrays);
  }

  // For a warp that differentiates weights which another has rebuilt.
  TILEWISE_INLINE void expect_huge(bool any_is_huge) { any_is_huge_ = any_is_huge; }

  // As in the forward pass, a huge maximum is subtracted exactly, not in exp2's FMA.
  TILEWISE_INLINE void subtract_huge(const core::AttentionProblem& problem, const Place& place,
                                     bool any_is_huge, Scores& scores) {
    const float scale = problem.scale.narrow;
    any_is_huge_ = any_is_huge;
    if (kScalesFirst || __builtin_expect(any_is_huge_, false)) {
      scores.for_each([&](float& score, int half, int element) {
        score = (kScalesFirst ? score : score * scale) -
                queries_.at(place.arrays, kExact, half, element);
      });
    }
  }

  // Weights that are dropped come out negated.
  TILEWISE_INLINE void exponentiate(const core::AttentionProblem& problem, const Place& place,
                                    Scores& scores) const {
    const float log2_scale =
        kScalesFirst || any_is_huge_ ? tile::kLog2E : problem.scale.narrow * tile::kLog2E;
    scores.for_each([&](float& score, int half, int element) {
      const float offset = queries_.at(place.arrays, kOffset, half, element);
      if constexpr (ptx::kFullPrecision) {
        const float factor = sees_nothing(offset) ? 0 : is_one_hot(offset) ? 1 : offset;
        score = ptx::exp2_approx(score * log2_scale) * factor;
      } else {
        score = ptx::exp2_approx(fmaf(score, log2_scale, -offset));
      }
    });
    variant_.drop(problem.features, scores, place.first_column);
  }

  // Turns dP into the gradient of the scaled scores.
  TILEWISE_INLINE void differentiate(const BackwardParameters& parameters, const Place& place,
                                     Scores& weights, Scores& gradients) {
    const core::Features& features = parameters.problem.forward.features;
    if (__builtin_expect(any_is_huge_, false)) {
      gradients.for_each([&](float& gradient, int half, int element) {
        gradient = is_one_hot(queries_.at(place.arrays, kOffset, half, element)) ? 0 : gradient;
      });
    }
    const float gain = Variant::gain(features);
    gradients.for_each([&](float& gradient, int half, int element) {
      const float weight = weights.at(half, element);
      const float delta = queries_.at(place.arrays, kDelta, half, element);
      if constexpr (Variant::kDropsWeights) {
        gradient = fabsf(weight) * fmaf(weight > 0 ? gradient : 0, gain, -delta);
      } else {
        gradient = weight * (gradient - delta);
      }
    });
    variant_.backpropagate(features, parameters.problem.d_features, place.operands, gradients,
                           place.first_column);
  }

  // Turns sums into gradients, and calls take(gradient, whether it is dV).
  template <class RowGradient, class Dv, class Take>
  TILEWISE_INLINE void complete(const core::AttentionProblem& problem, const Visible& visible,
                                RowGradient& row_gradient, Dv& dv, const Take& take) const {
    bool is_blind[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if constexpr (C.key_major) {
        is_blind[half] = visible.of[half].size() == 0;
      } else {
        is_blind[half] = sees_nothing(queries_.at(nullptr, kOffset, half, 0));
      }
    }
    const auto complete_one = [&](auto& gradient, float factor, bool is_dv) {
      gradient.scale_rows({factor, factor});
      gradient.clear_rows(is_blind);
      take(gradient, is_dv);
    };
    if constexpr (C.writes_dv) {
      complete_one(dv, Variant::gain(problem.features), true);
    }
    if constexpr (C.writes_rows) {
      complete_one(row_gradient, problem.scale.narrow, false);
    }
  }

  // Completes and stores them. Each holds the `part`th stretch of its columns, and the sums over
  // that split of the queries.
  template <class RowGradient, class Dv>
  TILEWISE_INLINE void write(const BackwardParameters& parameters, tile::ThreadRows rows,
                             const Visible& visible, RowGradient& row_gradient, Dv& dv,
                             core::u8* scratch, int part, int split = 0) const {
    const core::BackwardProblem& backward = parameters.problem;
    const core::AttentionProblem& problem = backward.forward;
    if constexpr (C.key_major) {
      const int head = rows.head[0] / parameters.schedule.head_step;
      rows.head[0] = rows.head[1] =
          C.writes_shares ? head * parameters.schedule.splits + split : head;
    }
    const int start = C.key_major ? rows.sequence.k_start : rows.sequence.q_start;
    constexpr core::Element kType =
        C.writes_shares ? core::Element::Float32 : core::Element{C.type};
    const auto store = [&]<int kWidth>(tile::Accumulator<kWidth>& gradient, bool is_dv) {
      const core::Strided& target = is_dv ? backward.dv : C.key_major ? backward.dk : backward.dq;
      const int columns = is_dv ? problem.value_dim : problem.head_dim;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        tile::store_row<kType, C.stores_vectors, C.scratch_bytes()>(
            gradient, half,
            target.at<tile::Stored<kType>>(rows.batch, rows.head[half], start + rows.index[half],
                                           part * kWidth),
            rows.exists[half] ? columns - part * kWidth : 0, target.column_stride, scratch);
      }
    };
    complete(problem, visible, row_gradient, dv, store);
  }

 private:
  static constexpr bool kScalesFirst = C.scales_first || Variant::kTransformsScores;

  TILEWISE_INLINE static core::Range visible_from(const core::Band& band,
                                                  const tile::ThreadRows& rows, int half) {
    const int index = rows.index[half];
    if constexpr (C.key_major) {
      const bool exists = rows.exists[half] && index < rows.sequence.keys;
      return exists ? band.queries(rows.sequence, index) : core::Range{};
    } else {
      return band.keys(rows.sequence, index);
    }
  }

  QueryValues<C.key_major, kColumns, C.tile_columns> queries_;
  bool any_is_huge_ = false;  // among the current tile's queries
  Variant variant_;
};

}  // namespace tilewise::kernels
