// The layout for many rows. Sᵀ = K Qᵀ has rows along the lanes, and O += P V the head dimension, so
// neither K nor V is transposed.
#pragma once

#include "cpu/kernel/careful_product.hpp"
#include "cpu/kernel/packed_rows.hpp"
#include "cpu/kernel/prefetcher.hpp"
#include "cpu/kernel/product.hpp"
#include "cpu/kernel/scale.hpp"
#include "cpu/kernel/scratch.hpp"

namespace tilewise::cpu::TILEWISE_ISA {

template <class Packing>
class WideLayout {
 public:
  using Scalar = typename Packing::Scalar;

  WideLayout(const core::AttentionProblem& problem, const Scratch<Scalar>& scratch, int tiles)
      : problem_(problem),
        scratch_(scratch),
        scale_(problem.scale),
        by_column_(tiles > 1 && makes_thin_or_padded_strips(problem.value_dim)) {}

  static int width_for(int rows) { return round_up(rows, kLanes<Scalar>); }

  // About how often score() and accumulate() together step the prefetcher.
  [[nodiscard]] int prefetch_steps(const Panel<Scalar>& panel, int keys) const {
    const int strips = Product<Packing>::fewest_strips(problem_.value_dim);
    return (keys + (by_column_ ? problem_.value_dim : panel.rows * strips)) / kMicroRows;
  }

  void load_queries(const RowList& rows, const PanelState<Scalar>& state) const {
    read_by_column<Packing>(rows, scratch_.staging, state.queries);
    Packing::scale_words(state.queries, padded(rows.columns) / kPerWord * rows.count,
                         scale_.on_queries);
  }

  // `part` is a multiple of kMicroRows.
  void load_keys(const KeyTile<Scalar>& tile, Range part) const {
    const int first = part.begin - tile.keys.begin;
    Packing::read_words(tile.key_rows(problem_, part), tile.k_copy + first * scratch_.key_stride,
                        scratch_.key_stride);
    load_values(tile, part);
  }

  // Also writes each lane's greatest score to `max`, which is cheap while they are in registers.
  void score(const PanelState<Scalar>& state, const KeyTile<Scalar>& source,
             const ScoreTile<Scalar>& tile, Scalar* max, Prefetcher& prefetcher) const {
    for (int lane = 0; lane < tile.panel.width; lane += kLanes<Scalar>) {
      store(max + lane, splat(-Math<Scalar>::kInfinity));
    }
    if (tile.panel.chains > 1) {
      score_carefully(state, source, tile, max, prefetcher);
      return;
    }
    with_vectors(tile.panel,
                 [&](auto vectors) { score<vectors()>(state, source, tile, max, prefetcher); });
  }

  // outputs = outputs * rescale + packed weights x values
  void accumulate(const PanelState<Scalar>& state, const KeyTile<Scalar>& source,
                  const ScoreTile<Scalar>& weights, Prefetcher& prefetcher) const {
    const Panel<Scalar>& panel = state.panel;
    if (by_column_) {
      return with_vectors(panel, [&](auto vectors) {
        accumulate_columns<vectors()>(state, source, weights, prefetcher);
      });
    }
    const Range keys = weights.key_range();
    // At an edge of the band, each few rows take only the keys that they see.
    const int step = weights.is_at_edge() ? 2 * kMicroRows : panel.rows;
    for (int row = 0; row < panel.rows; row += step) {
      const Range rows{row, lesser(row + step, panel.rows)};
      const Range seen = trim(keys, {panel.begin[row], panel.end[rows.end - 1]}, kPerWord);
      if (seen.size() > 0) {
        accumulate_rows(state, source, weights, rows, seen, prefetcher);
      }
    }
  }

  // Leaves them as padded rows.
  void finish_outputs(const PanelState<Scalar>& state) const {
    if (by_column_) {
      const int columns = padded(problem_.value_dim);
      const int width = state.panel.width;
      __builtin_memcpy(scratch_.staging, state.outputs, sizeof(Scalar) * columns * width);
      transpose(scratch_.staging, width, columns, width, state.outputs, columns);
    }
  }

 private:
  static constexpr int kPerWord = Packing::kPerWord;
  static constexpr int kLeastBroadColumns = 64;
  static constexpr int kMostTransposedColumns = 128;
  static_assert(kMostTransposedColumns * kPanelRows<Scalar> <=
                kStagedRows * core::kMaxPagedHeadDim);

  // Over several tiles it then pays to sum Oᵀ += Vᵀ Pᵀ instead, and transpose that.
  static bool makes_thin_or_padded_strips(int columns) {
    return columns < kLeastBroadColumns ||
           (columns < kMostTransposedColumns && columns % kColumnStep != 0);
  }

  [[nodiscard]] Scalar* value_line(const KeyTile<Scalar>& tile, int key) const {
    return tile.v_copy + (key - tile.keys.begin) / kPerWord * scratch_.value_stride;
  }

  void load_values(const KeyTile<Scalar>& tile, Range part) const {
    const int stride = scratch_.value_stride;
    if constexpr (kPerWord == 1) {
      Packing::read_words(tile.value_rows(problem_, part), value_line(tile, part.begin), stride);
    } else {
      for (int key = part.begin; key < part.end; key += kMicroRows) {
        Packing::read_words(tile.value_rows(problem_, {key, key + kMicroRows}), scratch_.staging,
                            stride);
        pair_rows<Packing>(scratch_.staging, kMicroRows, problem_.value_dim, stride,
                           value_line(tile, key));
      }
    }
  }

  void accumulate_rows(const PanelState<Scalar>& state, const KeyTile<Scalar>& source,
                       const ScoreTile<Scalar>& weights, Range rows, Range keys,
                       Prefetcher& prefetcher) const {
    const int columns = padded(problem_.value_dim);
    const int width = state.panel.width;
    const Scalar* const first =
        weights.scores + (keys.begin - weights.first_key) / kPerWord * width;
    Product<Packing>::rescale_and_add(
        {state.outputs + rows.begin * columns, round_up(rows.size(), kRowStep<Scalar>), columns},
        state.rescale + rows.begin,
        {Packing::as_words(first + rows.begin), 1, width,
         Packing::as_words(value_line(source, keys.begin)), scratch_.value_stride,
         keys.size() / kPerWord},
        prefetcher);
  }

  template <int Vectors>
  [[gnu::noinline]] void accumulate_columns(const PanelState<Scalar>& state,
                                            const KeyTile<Scalar>& source,
                                            const ScoreTile<Scalar>& weights,
                                            Prefetcher& prefetcher) const {
    constexpr int kWidth = Vectors * kLanes<Scalar>;
    const auto* const values = Packing::as_words(value_line(source, weights.first_key));
    const Scalar* const rescale = state.rescale;
    for (int column = 0; column < problem_.value_dim; column += kMicroRows) {
      prefetcher.step();
      Scalar* const outputs = state.outputs + column * kWidth;
      multiply<Packing, kMicroRows, Vectors>(
          {values + column, 1, scratch_.value_stride, Packing::as_words(weights.scores), kWidth,
           weights.keys / kPerWord},
          [=](int row, int vector, Vector<Scalar> sum) TILEWISE_INLINE_LAMBDA {
            Scalar* const output = outputs + row * kWidth + vector * kLanes<Scalar>;
            store(output, load(output) * load(rescale + vector * kLanes<Scalar>) + sum);
          });
    }
  }

  [[nodiscard]] Operands<typename Packing::Word> score_operands(
      const PanelState<Scalar>& state, const KeyTile<Scalar>& source,
      const ScoreTile<Scalar>& tile) const {
    const i64 stride = scratch_.key_stride;
    return {Packing::as_words(source.k_copy) + (tile.first_key - source.keys.begin) * stride,
            stride,
            1,
            Packing::as_words(state.queries),
            tile.panel.width,
            ceil_div(problem_.head_dim, kPerWord)};
  }

  void score_carefully(const PanelState<Scalar>& state, const KeyTile<Scalar>& source,
                       const ScoreTile<Scalar>& tile, Scalar* max, Prefetcher& prefetcher) const {
    const int width = tile.panel.width;
    assign_careful_product<Packing>(tile, score_operands(state, source, tile), scale_.after_product,
                                    prefetcher);
    for (const Scalar* line = tile.scores; line != tile.scores + tile.keys * width; line += width) {
      for (int lane = 0; lane < width; lane += kLanes<Scalar>) {
        store(max + lane, Math<Scalar>::max(load(max + lane), load(line + lane)));
      }
    }
  }

  template <int Vectors>
  [[gnu::noinline]] void score(const PanelState<Scalar>& state, const KeyTile<Scalar>& source,
                               const ScoreTile<Scalar>& tile, Scalar* max,
                               Prefetcher& prefetcher) const {
    constexpr int kWidth = Vectors * kLanes<Scalar>;
    auto operands = score_operands(state, source, tile);
    for (int key = 0; key < tile.keys;
         key += kMicroRows, operands.a += kMicroRows * operands.a_row_stride) {
      prefetcher.step();
      Scalar* const scores = tile.scores + key * kWidth;
      const Scalar factor = scale_.after_product;
      Vector<Scalar> greatest[Vectors];
      multiply<Packing, kMicroRows, Vectors>(
          {operands.a, operands.a_row_stride, 1, operands.b, kWidth, operands.steps},
          [&](int row, int vector, Vector<Scalar> sum) TILEWISE_INLINE_LAMBDA {
            const int lane = vector * kLanes<Scalar>;
            const Vector<Scalar> score = sum * factor;
            store(scores + row * kWidth + lane, score);
            greatest[vector] =
                Math<Scalar>::max(row == 0 ? load(max + lane) : greatest[vector], score);
            if (row == kMicroRows - 1) {
              store(max + lane, greatest[vector]);
            }
          });
    }
  }

  const core::AttentionProblem& problem_;
  const Scratch<Scalar>& scratch_;
  SplitScale<Scalar> scale_;
  bool by_column_;  // as outputs lie until they are finished; finite bits are the same
};

}  // namespace tilewise::cpu::TILEWISE_ISA
