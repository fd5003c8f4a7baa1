// The backward pass of one panel: from its saved rows, through score tiles, to its dQ.
#pragma once

#include "cpu/kernel/backward/layout.hpp"
#include "cpu/kernel/backward/variant.hpp"

namespace tilewise::cpu::TILEWISE_ISA {

template <class Scalar>
TILEWISE_INLINE void scale_row(Scalar* row, int columns, Scalar factor) {
  for (int at = 0; at < columns; at += kLanes<Scalar>) {
    store(row + at, load(row + at) * factor);
  }
}

template <class Packing>
class PanelBackward {
 public:
  using Scalar = typename Packing::Scalar;
  using State = BackwardPanel<Scalar>;

  PanelBackward(const BackwardCall& call, const HeadTask& task,
                const BackwardScratch<Scalar>& scratch, const HeadSums<Scalar>& sums,
                const BackwardLayout<Packing>& layout)
      : problem_(call.problem),
        forward_(problem_.forward),
        task_(task),
        scratch_(scratch),
        sums_(sums),
        layout_(layout),
        q_start_(forward_.batch.sequence(task.sequence).q_start),
        variant_(forward_.features),
        gradients_(call, scratch, task.sequence),
        needs_d_scores_(problem_.dq.data != nullptr || problem_.dk.data != nullptr ||
                        gradients_.needs_score_gradients()) {}

  [[nodiscard]] bool needs_tiles() const { return needs_d_scores_ || sums_.dv != nullptr; }

  void start(State& state) const {
    state.started = true;
    load_statistics(state);
    variant_.find_row_terms(task_.sequence, state.panel, state.row_terms);
    Address rows[kPanelRows<Scalar>];
    layout_.load_queries(seeing_rows(state, forward_.q, forward_.head_dim, rows), state.q);
    layout_.load_d_out(seeing_rows(state, problem_.d_out, forward_.value_dim, rows), state.d_out);
    layout_.dot_outputs(seeing_rows(state, forward_.out, forward_.value_dim, rows), state.d_out,
                        state.softmax.delta);
    subtract_d_lse(state);
    if (task_.wave == 0) {
      fill_zero(state.dq, padded(forward_.head_dim) * state.panel.width);
      gradients_.add_extra_logit_gradients(state.panel, state.softmax);
    }
  }

  void visit(const State& state, Range keys, Prefetcher& prefetcher) const {
    const Panel<Scalar>& panel = state.panel;
    const ScoreTile<Scalar> weights{panel, scratch_.weights, keys.begin, keys.size()};
    const ScoreTile<Scalar> d_scores{panel, scratch_.d_scores, keys.begin, keys.size()};
    const ScoreTile<Scalar> kept{panel, scratch_.spare, keys.begin, keys.size()};

    layout_.score(state, weights, prefetcher);
    gradients_.transform(weights, state.row_terms);
    if (keys.begin < panel.seen_by_all.begin || keys.end > panel.seen_by_all.end) {
      hide_outside_band(weights);
    }
    if (needs_d_scores_) {
      layout_.find_weight_gradients(state, d_scores, prefetcher);
    }
    if (gradients_.drops_weights()) {
      fill_ones(kept);
      variant_.drop(kept, state.row_terms);
      if (needs_d_scores_) {
        multiply_by(kept, d_scores);
      }
    }
    state.softmax.differentiate(weights, needs_d_scores_ ? d_scores.scores : nullptr);

    if (sums_.dv != nullptr) {
      if (gradients_.drops_weights()) {
        multiply_by(kept, weights);
      }
      layout_.add_to_dv(state, weights, sums_.dv, prefetcher);
    }
    if (needs_d_scores_) {
      gradients_.pass_back(d_scores, state.row_terms, scratch_.spare);
    }
    if (sums_.dk != nullptr) {
      layout_.add_to_dk(state, d_scores, sums_.dk, prefetcher);
    }
    if (problem_.dq.data != nullptr) {
      layout_.add_to_dq(state, d_scores, prefetcher);
    }
  }

  void write_dq(const State& state) const {
    const Panel<Scalar>& panel = state.panel;
    const int columns = padded(forward_.head_dim);
    scale_row(state.dq, columns * panel.width, layout_.dq_factor());
    transpose(state.dq, panel.width, columns, panel.width, scratch_.staging, columns);
    for (int row = 0; row < panel.rows; ++row) {
      write_row(scratch_.staging + row * columns, forward_.head_dim, problem_.dq,
                index_of(problem_.dq, panel.places[row]));
    }
  }

  [[nodiscard]] PanelRows<Scalar> rows_of(const core::Strided& tensor, const State& state) const {
    return {tensor, state.panel, tensor.index(task_.sequence, 0, q_start_)};
  }

 private:
  [[nodiscard]] i64 index_of(const core::Strided& tensor, RowPlace place, int column = 0) const {
    return tensor.index(task_.sequence, place.head, q_start_ + place.query, column);
  }

  // The state and the LSE's gradient have the type that is computed with.
  [[nodiscard]] Scalar scalar_at(const core::Strided& tensor, RowPlace place,
                                 int column = 0) const {
    return load_as<Scalar>(address_of(tensor, index_of(tensor, place, column)));
  }

  void load_statistics(State& state) const {
    for (int row = 0; row < state.panel.width; ++row) {
      const RowPlace place = state.panel.places[row];
      const Scalar sum = row < state.panel.rows ? scalar_at(forward_.state, place, 1) : 0;
      state.softmax.max[row] =
          sum == 0 ? Math<Scalar>::kInfinity : scalar_at(forward_.state, place);
      state.softmax.inverse_sum[row] = sum == 0 ? 0 : 1 / sum;
    }
  }

  // Blind rows are read as zeros, so that nothing they hold reaches a gradient.
  RowList seeing_rows(const State& state, const core::Strided& tensor, int columns,
                      Address* addresses) const {
    for (int row = 0; row < state.panel.width; ++row) {
      addresses[row] = state.softmax.is_blind(row)
                           ? nullptr
                           : address_of(tensor, index_of(tensor, state.panel.places[row]));
    }
    return {tensor, addresses, state.panel.width, columns};
  }

  void subtract_d_lse(State& state) const {
    for (int row = 0; problem_.d_lse.data != nullptr && row < state.panel.rows; ++row) {
      if (!state.softmax.is_blind(row)) {
        state.softmax.delta[row] -= scalar_at(problem_.d_lse, state.panel.places[row]);
      }
    }
  }

  static void fill_ones(const ScoreTile<Scalar>& tile) {
    Scalar* const end = tile.scores + tile.keys * tile.panel.width;
    for (Scalar* at = tile.scores; at != end; at += kLanes<Scalar>) {
      store(at, splat(Scalar{1}));
    }
  }

  static void multiply_by(const ScoreTile<Scalar>& factors, const ScoreTile<Scalar>& tile) {
    const Scalar* const from = factors.scores;
    Scalar* const to = tile.scores;
    for (int at = 0, size = tile.keys * tile.panel.width; at < size; at += kLanes<Scalar>) {
      store(to + at, load(to + at) * load(from + at));
    }
  }

  const core::BackwardProblem& problem_;
  const core::AttentionProblem& forward_;
  const HeadTask& task_;
  const BackwardScratch<Scalar>& scratch_;
  const HeadSums<Scalar>& sums_;
  const BackwardLayout<Packing>& layout_;
  int q_start_;
  Variant<Scalar> variant_;
  BackwardVariant<Scalar> gradients_;
  bool needs_d_scores_;
};

}  // namespace tilewise::cpu::TILEWISE_ISA
