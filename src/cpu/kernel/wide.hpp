// The layout for many rows. Both products are computed transposed, with rows along the lanes:
// Sᵀ = K Qᵀ and Oᵀ += Vᵀ Pᵀ. K and V are only ever broadcast, so they need no transposition.
#pragma once

#include "cpu/kernel/careful_product.hpp"
#include "cpu/kernel/packed_rows.hpp"
#include "cpu/kernel/prefetcher.hpp"
#include "cpu/kernel/scale.hpp"
#include "cpu/kernel/scratch.hpp"

namespace tilewise::cpu::TILEWISE_ISA {

template <class Packing>
class WideLayout {
 public:
  using Scalar = typename Packing::Scalar;

  WideLayout(const core::AttentionProblem& problem, const Scratch<Scalar>& scratch)
      : problem_(problem), scratch_(scratch), scale_(problem.scale) {}

  static int width_for(int rows) { return round_up(rows, kLanes<Scalar>); }

  // How often score() and accumulate() together step the prefetcher for a whole tile.
  [[nodiscard]] int prefetch_steps(int keys) const {
    return (keys + problem_.value_dim) / kMicroRows;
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
    for (int key = part.begin; key < part.end; key += kMicroRows) {
      load_values(tile, key);
    }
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
                  const ScoreTile<Scalar>& weights, const Scalar* rescale,
                  Prefetcher& prefetcher) const {
    with_vectors(weights.panel, [&](auto vectors) {
      accumulate<vectors()>(state, source, weights, rescale, prefetcher);
    });
  }

  // A vector's worth of output rows from `first_row` on, each padded.
  [[nodiscard]] const Scalar* output_rows(const PanelState<Scalar>& state, int first_row) const {
    const int columns = padded(problem_.value_dim);
    transpose(state.outputs + first_row, state.panel.width, columns, kLanes<Scalar>,
              scratch_.staging, columns);
    return scratch_.staging;
  }

 private:
  static constexpr int kPerWord = Packing::kPerWord;

  // V is copied into strips of kMicroRows columns, so that a micro-kernel reads one in order and
  // leaves the first-level cache to the weights.
  static Scalar* value_strip(const KeyTile<Scalar>& tile, int key, int column) {
    return tile.v_copy + column * tile.keys.size() +
           (key - tile.keys.begin) / kPerWord * kMicroRows;
  }

  void load_values(const KeyTile<Scalar>& tile, int first_key) const {
    const int columns = padded(problem_.value_dim);
    Scalar* const rows = scratch_.staging;
    Packing::read_words(tile.value_rows(problem_, {first_key, first_key + kMicroRows}), rows,
                        columns);
    const int strip_size = tile.keys.size() * kMicroRows;
    Scalar* strip = value_strip(tile, first_key, 0);
    for (int column = 0; column < columns; column += kMicroRows, strip += strip_size) {
      TILEWISE_UNROLL
      for (int line = 0; line < kMicroRows / kPerWord; ++line) {
        Packing::template copy_line<kMicroRows>(rows + line * kPerWord * columns, columns, column,
                                                strip + line * kMicroRows);
      }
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

  template <int Vectors>
  [[gnu::noinline]] void accumulate(const PanelState<Scalar>& state, const KeyTile<Scalar>& source,
                                    const ScoreTile<Scalar>& weights, const Scalar* rescale,
                                    Prefetcher& prefetcher) const {
    constexpr int kWidth = Vectors * kLanes<Scalar>;
    for (int column = 0; column < problem_.value_dim; column += kMicroRows) {
      prefetcher.step();
      Scalar* const outputs = state.outputs + column * kWidth;
      multiply<Packing, kMicroRows, Vectors>(
          {Packing::as_words(value_strip(source, weights.first_key, column)), 1, kMicroRows,
           Packing::as_words(weights.scores), kWidth, weights.keys / kPerWord},
          [=](int row, int vector, Vector<Scalar> sum) TILEWISE_INLINE_LAMBDA {
            Scalar* const output = outputs + row * kWidth + vector * kLanes<Scalar>;
            store(output, load(output) * load(rescale + vector * kLanes<Scalar>) + sum);
          });
    }
  }

  const core::AttentionProblem& problem_;
  const Scratch<Scalar>& scratch_;
  SplitScale<Scalar> scale_;
};

}  // namespace tilewise::cpu::TILEWISE_ISA
