// Runs the hooks of a variant's parts over a tile of scores in registers.
#pragma once

#include "core/problem.hpp"
#include "core/row_statistics.hpp"
#include "cuda/tile/dropout.cuh"
#include "cuda/tile/operand.cuh"
#include "cuda/tile/part_gradient.cuh"

namespace tilewise::tile {

using RowStatistics = core::RowStatistics<Math>;
using Gradients = core::Features::Gradients;

template <class Part, PartConfig C, int kColumns>
class AppliedPart {
 public:
  using Scores = Accumulator<kColumns>;
  static constexpr bool kTransformsScores = core::TransformsScores<Part, Math>;
  static constexpr bool kHidesKeys = core::HidesKeys<Part, Math>;
  static constexpr bool kDropsWeights = core::DropsWeights<Part>;
  static constexpr int kBufferBytes = C.bytes_per_warp(kColumns);

  TILEWISE_INLINE void begin(const core::AttentionProblem& problem, const ThreadRows& rows) {
    const Part& part = problem.features.get<Part>();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      diagonals_[half] = C.transposed ? rows.index[half] - problem.band.diagonal(rows.sequence, 0)
                                      : problem.band.diagonal(rows.sequence, rows.index[half]);
      if constexpr (core::HasRowTerm<Part, Math>) {
        row_terms_[half] = part.template row_term<Math>(rows.batch, rows.head[half]);
      }
    }
    if constexpr (core::CoversNewKeys<Part>) {
      static_assert(C.operand == OperandPath::Direct);
      ThreadRows covered = rows;
      covered.sequence.k_start = 0;
      covered.sequence.keys = min(part.new_keys, rows.sequence.queries);
      operand_.begin(part.operand, covered);
      first_covered_ = ptx::uniform(problem.band.diagonal(rows.sequence, 0));
    } else if constexpr (core::HasOperand<Part>) {
      operand_.begin(part.operand, rows);
    }
    if constexpr (kDropsWeights) {
      stream_ = part.random_stream(rows.batch, ptx::uniform(rows.head[0]));
      first_row_ = rows.index[0];
    }
  }

  TILEWISE_INLINE void fetch(const core::Features& features, u8* buffer, int first_column,
                             bool is_masked) const {
    if constexpr (core::HasOperand<Part>) {
      if (kTransformsScores || is_masked) {
        operand_.fetch(features.get<Part>().operand, buffer, first_column);
      }
    }
  }

  TILEWISE_INLINE void apply(const core::Features& features, const u8* buffer, Scores& scores,
                             int first_column, bool is_masked) {
    if (kHidesKeys && !kTransformsScores && !is_masked) {
      return;
    }
    const Part& part = features.get<Part>();
    if constexpr (core::HasOperand<Part>) {
      await_operand<C>();
    }
    if (core::CoversNewKeys<Part> && first_column + kColumns <= first_covered_) {
      return;
    }
    inputs_ = scores;
    scores.for_each([&](float& score, int half, int element) {
      const core::Cell<Math> cell = cell_at(part, buffer, first_column, half, element);
      float changed = score;
      if constexpr (kTransformsScores) {
        changed = part.score(changed, cell);
      }
      if constexpr (kHidesKeys) {
        changed = part.visible(cell) ? changed : ptx::negative_infinity();
      }
      score = covers(first_column + fragment_column(ptx::lane(), element)) ? changed : score;
    });
  }

  TILEWISE_INLINE void drop(const core::Features& features, Scores& weights,
                            int first_column) const {
    if constexpr (kDropsWeights) {
      negate_dropped<C.transposed>(weights, stream_, features.get<Part>().threshold, first_row_,
                                   first_column);
    }
  }

  TILEWISE_INLINE static float gain(const core::Features& features) {
    if constexpr (kDropsWeights) {
      return features.get<Part>().gain.narrow;
    } else {
      return 1;
    }
  }

  TILEWISE_INLINE static float complete(const core::Features& features, int batch, int head,
                                        RowStatistics& row) {
    if constexpr (core::HasExtraLogit<Part, Math>) {
      row.add({features.get<Part>().template extra_logit<Math>(batch, head), 1});
    }
    if constexpr (core::ScalesValues<Part, Math>) {
      return features.get<Part>().template value_scale<Math>(batch, head);
    } else {
      return gain(features);
    }
  }

  TILEWISE_INLINE void begin_gradient(const Gradients& targets, const ThreadRows& rows) {
    if constexpr (C.gradient != GradientPath::None) {
      writer_.begin(targets.of<Part>(), rows);
    }
  }

  TILEWISE_INLINE void backpropagate(const core::Features& features, const Gradients& targets,
                                     const u8* buffer, Scores& gradients, int first_column) {
    const Part& part = features.get<Part>();
    Scores shares;
    gradients.for_each([&](float& gradient, int half, int element) {
      const core::Cell<Math> cell = cell_at(part, buffer, first_column, half, element);
      if constexpr (core::HasRowTermGradient<Part, Math>) {
        shares.at(half, element) = part.row_term_gradient(gradient, cell);
      } else if constexpr (core::HasOperandGradient<Part, Math>) {
        shares.at(half, element) = part.operand_gradient(gradient, cell);
      }
      if constexpr (core::HasScoreGradient<Part, Math>) {
        gradient = part.score_gradient(gradient, inputs_.at(half, element), cell);
      }
    });
    if constexpr (C.gradient != GradientPath::None) {
      writer_.take(targets.of<Part>(), shares, first_column);
    }
  }

  TILEWISE_INLINE void end_gradient() {
    if constexpr (C.gradient != GradientPath::None) {
      writer_.end();
    }
  }

 private:
  [[nodiscard]] TILEWISE_INLINE bool covers(int column) const {
    if constexpr (core::CoversNewKeys<Part>) {
      return operand_.has(column - first_covered_);
    } else {
      return true;
    }
  }

  TILEWISE_INLINE core::Cell<Math> cell_at(const Part& part, const u8* buffer, int first_column,
                                           int half, int element) const {
    const int lane_column = first_column + fragment_column(ptx::lane(), 0);
    const float past_diagonal = static_cast<float>(lane_column - diagonals_[half]) +
                                static_cast<float>(fragment_column(0, element));
    core::Cell<Math> cell = {C.transposed ? -past_diagonal : past_diagonal, row_terms_[half], 0};
    if constexpr (core::HasOperand<Part>) {
      cell.operand =
          operand_.read(part.operand, buffer, first_column - first_covered_, half, element);
    }
    return cell;
  }

  // What no hook reads costs no register.
  int diagonals_[2] = {};  // the column of each row's diagonal
  float row_terms_[2] = {};
  OperandReader<C, kColumns> operand_;
  core::RandomStream stream_ = {};
  int first_row_ = 0;
  int first_covered_ = 0;  // the key of the operand's first column
  Scores inputs_;
  GradientWriter<C, kColumns> writer_;
};

// `buffer` is the calling warp's own kBufferBytes of shared memory.
template <class... Applied>
struct Variant : Applied... {
  static constexpr bool kHasParts = sizeof...(Applied) > 0;
  static constexpr bool kTransformsScores = (Applied::kTransformsScores || ...);
  static constexpr bool kHidesKeys = (Applied::kHidesKeys || ...);
  static constexpr bool kDropsWeights = (Applied::kDropsWeights || ...);
  static constexpr int kBufferBytes = (Applied::kBufferBytes + ... + 0);

  TILEWISE_INLINE void begin(const core::AttentionProblem& problem, const ThreadRows& rows) {
    (Applied::begin(problem, rows), ...);
  }

  // Starts loading what `apply` will need for the tile at `first_column`. Unless it
  // `is_masked`, no part hides any of it.
  TILEWISE_INLINE void fetch(const core::Features& features, u8* buffer, int first_column,
                             bool is_masked = true) const {
    ((Applied::fetch(features, buffer, first_column, is_masked), buffer += Applied::kBufferBytes),
     ...);
  }

  template <class Scores>
  TILEWISE_INLINE void apply(const core::Features& features, const u8* buffer, Scores& scores,
                             int first_column, bool is_masked = true) {
    ((Applied::apply(features, buffer, scores, first_column, is_masked),
      buffer += Applied::kBufferBytes),
     ...);
  }

  // Negates the weights that are dropped; the others are still to be multiplied by `gain`.
  template <class Scores>
  TILEWISE_INLINE void drop(const core::Features& features, Scores& weights,
                            int first_column) const {
    (Applied::drop(features, weights, first_column), ...);
  }

  TILEWISE_INLINE static float gain(const core::Features& features) {
    return (Applied::gain(features) * ... * 1.0F);
  }

  // Called once a row, after all its keys. Gives the factor that finishes its accumulated output.
  TILEWISE_INLINE static float complete(const core::Features& features, int batch, int head,
                                        RowStatistics& row) {
    const float accumulated_max = row.max;
    float factor = 1;
    ((factor *= Applied::complete(features, batch, head, row)), ...);
    float weight = row.weight(accumulated_max);
    if (ptx::kFullPrecision && weight > 0) {
      // Division is approximate, and one step of Newton's method finishes it.
      weight += fmaf(-weight, row.sum, Math::exp(accumulated_max - row.max)) / row.sum;
    }
    return weight * factor;
  }

  TILEWISE_INLINE void begin_gradient(const Gradients& targets, const ThreadRows& rows) {
    (Applied::begin_gradient(targets, rows), ...);
  }

  // Takes the gradient of what `apply` last returned back to what it was given.
  template <class Scores>
  TILEWISE_INLINE void backpropagate(const core::Features& features, const Gradients& targets,
                                     const u8* buffer, Scores& gradients, int first_column) {
    if constexpr (sizeof...(Applied) > 0) {
      backpropagate_through<Applied...>(features, targets, buffer, gradients, first_column);
    }
  }

  TILEWISE_INLINE void end_gradient() { (Applied::end_gradient(), ...); }

 private:
  template <class First, class... Later, class Scores>
  TILEWISE_INLINE void backpropagate_through(const core::Features& features,
                                             const Gradients& targets, const u8* buffer,
                                             Scores& gradients, int first_column) {
    if constexpr (sizeof...(Later) > 0) {
      backpropagate_through<Later...>(features, targets, buffer + First::kBufferBytes, gradients,
                                      first_column);
    }
    First::backpropagate(features, targets, buffer, gradients, first_column);
  }
};

}  // namespace tilewise::tile
