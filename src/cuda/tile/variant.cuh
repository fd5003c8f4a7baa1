// Runs the hooks of a variant's parts over a tile of scores in registers.
#pragma once

#include "core/problem.hpp"
#include "core/row_statistics.hpp"
#include "cuda/tile/operand.cuh"

namespace tilewise::tile {

using RowStatistics = core::RowStatistics<Math>;

// The two rows of a tile that a thread holds. One past the sequence's end repeats its last row.
struct ThreadRows {
  int batch;
  core::Sequence sequence;
  int head[2];
  int query[2];
  bool exists[2];
};

template <class Part, OperandConfig kOperand, int kKeys>
class AppliedPart {
 public:
  static constexpr bool kTransformsScores = core::TransformsScores<Part, Math>;
  static constexpr int kBufferBytes = kOperand.bytes_per_warp(kKeys);

  TILEWISE_INLINE void begin(const core::AttentionProblem& problem, const ThreadRows& rows) {
    const Part& part = problem.features.get<Part>();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      diagonals_[half] = problem.band.diagonal(rows.sequence, rows.query[half]);
      if constexpr (core::HasRowTerm<Part, Math>) {
        row_terms_[half] = part.template row_term<Math>(rows.batch, rows.head[half]);
      }
    }
    if constexpr (core::HasOperand<Part>) {
      const auto first_key = [&](int half) {
        return part.operand.template at<const Stored<kOperand.type>>(
            rows.batch, rows.head[half], rows.sequence.q_start + rows.query[half],
            rows.sequence.k_start);
      };
      operand_.begin({first_key(0), first_key(1)}, part.operand.column_stride, rows.sequence.keys);
    }
  }

  TILEWISE_INLINE void fetch(u8* buffer, int first_key) const {
    if constexpr (core::HasOperand<Part>) {
      operand_.fetch(buffer, first_key);
    }
  }

  TILEWISE_INLINE void apply(const core::Features& features, const u8* buffer,
                             Accumulator<kKeys>& scores, int first_key) const {
    const Part& part = features.get<Part>();
    if constexpr (core::HasOperand<Part>) {
      operand_.await();
    }
    const int lane_key = first_key + fragment_column(ptx::lane(), 0);
    scores.for_each([&](float& score, int half, int element) {
      core::Cell<Math> cell = {static_cast<float>(lane_key - diagonals_[half]) +
                                   static_cast<float>(fragment_column(0, element)),
                               row_terms_[half], 0};
      if constexpr (core::HasOperand<Part>) {
        cell.operand = operand_.read(buffer, first_key, half, element);
      }
      if constexpr (kTransformsScores) {
        score = part.score(score, cell);
      }
      if constexpr (core::HidesKeys<Part, Math>) {
        score = part.visible(cell) ? score : ptx::negative_infinity();
      }
    });
  }

  TILEWISE_INLINE static void complete(const core::Features& features, int batch, int head,
                                       RowStatistics& row) {
    if constexpr (core::HasExtraLogit<Part, Math>) {
      row.add({features.get<Part>().template extra_logit<Math>(batch, head), 1});
    }
  }

 private:
  // What no hook reads costs no register.
  int diagonals_[2] = {};
  float row_terms_[2] = {};
  OperandReader<kOperand, kKeys> operand_;
};

// `buffer` is the calling warp's own kBufferBytes of shared memory.
template <class... Applied>
struct Variant : Applied... {
  static constexpr bool kTransformsScores = (Applied::kTransformsScores || ...);
  static constexpr int kBufferBytes = (Applied::kBufferBytes + ... + 0);

  TILEWISE_INLINE void begin(const core::AttentionProblem& problem, const ThreadRows& rows) {
    (Applied::begin(problem, rows), ...);
  }

  // Starts loading what `apply` will need for the tile at `first_key`.
  TILEWISE_INLINE void fetch(u8* buffer, int first_key) const {
    ((Applied::fetch(buffer, first_key), buffer += Applied::kBufferBytes), ...);
  }

  template <class Scores>
  TILEWISE_INLINE void apply(const core::Features& features, const u8* buffer, Scores& scores,
                             int first_key) const {
    ((Applied::apply(features, buffer, scores, first_key), buffer += Applied::kBufferBytes), ...);
  }

  // Called once a row, after all its keys.
  TILEWISE_INLINE static void complete(const core::Features& features, int batch, int head,
                                       RowStatistics& row) {
    (Applied::complete(features, batch, head, row), ...);
  }
};

}  // namespace tilewise::tile
