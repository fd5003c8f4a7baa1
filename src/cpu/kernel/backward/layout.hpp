// The five products of the backward pass, in the wide layout, and the copies that they read.
// Sᵀ = K Qᵀ, dPᵀ = V dOᵀ and dQᵀ += Kᵀ dSᵀ have rows along the lanes. dV += Pᵀ dO and dK += dSᵀ Q
// have the head dimension along them, so that no score tile is ever transposed.
#pragma once

#include "cpu/kernel/backward/scratch.hpp"
#include "cpu/kernel/careful_product.hpp"
#include "cpu/kernel/packed_rows.hpp"
#include "cpu/kernel/product.hpp"
#include "cpu/kernel/scale.hpp"

namespace tilewise::cpu::TILEWISE_ISA {

template <class Packing>
class BackwardLayout {
 public:
  using Scalar = typename Packing::Scalar;

  BackwardLayout(const core::AttentionProblem& problem, const BackwardScratch<Scalar>& scratch)
      : problem_(problem), scratch_(scratch), scale_(problem.scale) {}

  // What the sums of dQ and dK still have to be multiplied by.
  [[nodiscard]] Scalar dq_factor() const { return scale_.on_queries * scale_.after_product; }
  [[nodiscard]] Scalar dk_factor() const { return scale_.after_product; }

  void load_queries(const RowList& rows, const BothWays<Scalar>& to) const {
    load_both_ways(rows, scale_.on_queries, scratch_.key_stride, to);
  }

  void load_d_out(const RowList& rows, const BothWays<Scalar>& to) const {
    load_both_ways(rows, 1, scratch_.value_stride, to);
  }

  // dO · O, summed in the order of dP: where one key has all the weight, they cancel exactly.
  void dot_outputs(const RowList& outputs, const BothWays<Scalar>& d_out, int chains,
                   Scalar* dots) const {
    const int width = outputs.count;
    Scalar* const columns = scratch_.staging + kLanes<Scalar> * core::kMaxHeadDim;
    read_by_column<Packing>(outputs, scratch_.staging, columns);
    for (int lane = 0; lane < width; lane += kLanes<Scalar>) {
      const auto add_step = [&](Vector<Scalar> sum, int step) TILEWISE_INLINE_LAMBDA {
        return Packing::step(sum, load(Packing::as_words(columns) + step * width + lane),
                             load(Packing::as_words(d_out.by_column) + step * width + lane));
      };
      Vector<Scalar> sum{};
      if (chains > 1) {
        sum = sum_in_chains<Vector<Scalar>>(chains, words(outputs.columns), add_step);
      } else {
        for (int step = 0; step < words(outputs.columns); ++step) {
          sum = add_step(sum, step);
        }
      }
      store(dots + lane, sum);
    }
  }

  void load_keys(const KeyTile<Scalar>& tile) {
    first_key_ = tile.keys.begin;
    const RowList keys = tile.key_rows(problem_, tile.keys);
    Packing::read_words(keys, scratch_.keys, scratch_.key_stride);
    Packing::read_words(tile.value_rows(problem_, tile.keys), scratch_.values,
                        scratch_.value_stride);
    if constexpr (kPerWord > 1) {
      pair_rows<Packing>(scratch_.keys, keys.count, keys.columns, scratch_.key_stride,
                         scratch_.paired_keys);
    }
  }

  // Rounded exactly as in WideLayout::score: a huge score must meet the maximum saved from there.
  void score(const BackwardPanel<Scalar>& state, const ScoreTile<Scalar>& scores,
             Prefetcher& prefetcher) const {
    assign(scores, by_key(scratch_.keys, scratch_.key_stride, problem_.head_dim, state.q, scores),
           scale_.after_product, prefetcher);
  }

  void find_weight_gradients(const BackwardPanel<Scalar>& state, const ScoreTile<Scalar>& gradients,
                             Prefetcher& prefetcher) const {
    assign(
        gradients,
        by_key(scratch_.values, scratch_.value_stride, problem_.value_dim, state.d_out, gradients),
        1, prefetcher);
  }

  // For the three products below. Weights are paired along the rows, in place. Their scores'
  // gradients, unless null, are paired along the rows in the spare tile, and along the keys in
  // place.
  void pack(const ScoreTile<Scalar>& weights, Scalar* d_scores) const {
    if constexpr (kPerWord > 1) {
      const int width = weights.panel.width;
      Packing::pack_neighbours(weights.scores, weights.keys * width, weights.scores);
      if (d_scores != nullptr) {
        Packing::pack_neighbours(d_scores, weights.keys * width, scratch_.spare);
        Packing::pack_lines(d_scores, weights.keys, width, width, d_scores);
      }
    }
  }

  void add_to_dv(const BackwardPanel<Scalar>& state, const ScoreTile<Scalar>& weights, Scalar* dv,
                 Prefetcher& prefetcher) const {
    add_over_rows(weights, state.d_out, problem_.value_dim, dv, prefetcher);
  }

  void add_to_dk(const BackwardPanel<Scalar>& state, const ScoreTile<Scalar>& d_scores, Scalar* dk,
                 Prefetcher& prefetcher) const {
    Scalar* const factors = kPerWord > 1 ? scratch_.spare : d_scores.scores;
    add_over_rows({d_scores.panel, factors, d_scores.first_key, d_scores.keys}, state.q,
                  problem_.head_dim, dk, prefetcher);
  }

  void add_to_dq(const BackwardPanel<Scalar>& state, const ScoreTile<Scalar>& d_scores,
                 Prefetcher& prefetcher) const {
    const int width = state.panel.width;
    const int stride = scratch_.key_stride;
    const Word* keys = Packing::as_words(kPerWord > 1 ? scratch_.paired_keys : scratch_.keys) +
                       (d_scores.first_key - first_key_) / kPerWord * stride;
    Product<Packing>::add(
        {state.dq, round_up(problem_.head_dim, kMicroRows), width},
        {keys, 1, stride, Packing::as_words(d_scores.scores), width, words(d_scores.keys)},
        prefetcher);
  }

 private:
  using Word = typename Packing::Word;
  static constexpr int kPerWord = Packing::kPerWord;

  static int words(int scalars) { return ceil_div(scalars, kPerWord); }

  static void assign(const ScoreTile<Scalar>& tile, const Operands<Word>& operands, Scalar factor,
                     Prefetcher& prefetcher) {
    if (tile.panel.chains > 1) {
      assign_careful_product<Packing>(tile, operands, factor, prefetcher);
    } else {
      Product<Packing>::assign({tile.scores, tile.keys, tile.panel.width}, operands, factor,
                               prefetcher);
    }
  }

  void load_both_ways(const RowList& rows, Scalar factor, int stride,
                      const BothWays<Scalar>& to) const {
    Scalar* const copy = kPerWord > 1 ? scratch_.staging : to.by_row;
    const int size = row_words<Packing>(rows.columns);
    Packing::read_words(rows, copy, stride);
    for (int row = 0; factor != 1 && row < rows.count; ++row) {
      Packing::scale_words(copy + row * stride, size, factor);
    }
    transpose(copy, stride, rows.count, size, to.by_column, rows.count);
    if constexpr (kPerWord > 1) {
      pair_rows<Packing>(copy, rows.count, rows.columns, stride, to.by_row);
    }
  }

  [[nodiscard]] Operands<Word> by_key(const Scalar* copy, int stride, int columns,
                                      const BothWays<Scalar>& rows,
                                      const ScoreTile<Scalar>& tile) const {
    return {Packing::as_words(copy) + (tile.first_key - first_key_) * stride,
            stride,
            1,
            Packing::as_words(rows.by_column),
            tile.panel.width,
            words(columns)};
  }

  void add_over_rows(const ScoreTile<Scalar>& tile, const BothWays<Scalar>& rows, int columns,
                     Scalar* sums, Prefetcher& prefetcher) const {
    Product<Packing>::add(
        {sums + i64{tile.first_key} * padded(columns), tile.keys, padded(columns)},
        {Packing::as_words(tile.scores), words(tile.panel.width), 1, Packing::as_words(rows.by_row),
         scratch_stride<Scalar>(columns), words(tile.panel.rows)},
        prefetcher);
  }

  const core::AttentionProblem& problem_;
  const BackwardScratch<Scalar>& scratch_;
  SplitScale<Scalar> scale_;
  int first_key_ = 0;  // of the copies
};

}  // namespace tilewise::cpu::TILEWISE_ISA
