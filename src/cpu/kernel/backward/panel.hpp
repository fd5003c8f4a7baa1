// The backward pass of one panel: from its saved rows, through score tiles, to its dQ.
#pragma once

#include "cpu/kernel/backward/layout.hpp"
#include "cpu/kernel/backward/variant.hpp"
#include "cpu/kernel/guard_bits.hpp"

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
        sequence_(forward_.batch.sequence(task.sequence)),
        variant_(forward_.features),
        gradients_(call, scratch, task.sequence),
        needs_d_scores_(problem_.dq.data != nullptr || problem_.dk.data != nullptr ||
                        gradients_.needs_score_gradients()) {}

  [[nodiscard]] bool needs_tiles() const { return needs_d_scores_ || sums_.dv != nullptr; }

  void lay_out(State& state) const {
    load_statistics(state);
    state.started = false;
    state.finished = false;
    state.peaked = task_.wave == 0 && is_peaked(state);
  }

  void start(State& state) const {
    state.started = true;
    variant_.find_row_terms(task_.sequence, state.panel, state.row_terms);
    Address rows[kPanelRows<Scalar>];
    layout_.load_queries(seeing_rows(state, forward_.q, forward_.head_dim, rows), state.q);
    layout_.load_d_out(seeing_rows(state, problem_.d_out, forward_.value_dim, rows), state.d_out);
    Scalar* const delta = state.softmax.delta;
    if (task_.wave > 0) {
      __builtin_memcpy(delta, sums_.deltas + state.first_row, sizeof(state.softmax.delta));
      return;
    }
    fill_zero(state.dq, padded(forward_.head_dim) * state.panel.width);
    if (state.peaked) {
      fill_zero(delta, kPanelRows<Scalar>);
      fill_zero(state.weighted_sum, kPanelRows<Scalar>);
    } else {
      const RowList outputs = seeing_rows(state, forward_.out, forward_.value_dim, rows);
      layout_.dot_outputs(outputs, state.d_out, state.panel.chains, state.weighted_sum);
      if (forward_.has_guard_bits) {
        add_guard_bits(state, outputs);
      }
      complete_delta(state);
    }
  }

  // For a peaked panel, whose delta is 0 so far.
  void add_to_weighted_sum(State& state, Range keys) const {
    Prefetcher idle;
    rebuild(state, keys, true, idle);
    state.softmax.differentiate(tile_of(state, keys, scratch_.weights), scratch_.d_scores);
    const int width = state.panel.width;
    for (int lane = 0; lane < width; lane += kLanes<Scalar>) {
      Vector<Scalar> sum{};
      for (int key = 0; key < keys.size(); key += kLineStep) {
        const Scalar* terms = scratch_.d_scores + key * width + lane;
        sum += (load(terms) + load(terms + width)) +
               (load(terms + 2 * width) + load(terms + 3 * width));
      }
      store(state.weighted_sum + lane, load(state.weighted_sum + lane) + sum);
    }
  }

  void complete_delta(State& state) const {
    for (int row = 0; row < state.panel.width; ++row) {
      const bool has_d_lse = problem_.d_lse.data != nullptr && !state.softmax.is_blind(row);
      state.softmax.delta[row] =
          state.weighted_sum[row] -
          (has_d_lse ? Math<Scalar>::load(problem_.d_lse,
                                          index_of(problem_.d_lse, state.panel.places[row]))
                     : 0);
    }
    gradients_.add_extra_logit_gradients(state.panel, state.softmax);
    if (sums_.deltas != nullptr) {
      __builtin_memcpy(sums_.deltas + state.first_row, state.softmax.delta,
                       sizeof(state.softmax.delta));
    }
  }

  void prefetch_inputs(const State& state, Prefetcher& prefetcher) const {
    prefetcher.add(rows_of(forward_.q, state).list(forward_.head_dim));
    prefetcher.add(rows_of(problem_.d_out, state).list(forward_.value_dim));
    if (task_.wave == 0) {
      prefetcher.add(rows_of(forward_.out, state).list(forward_.value_dim));
    }
  }

  void visit(const State& state, Range keys, Prefetcher& prefetcher) const {
    const ScoreTile<Scalar> weights = tile_of(state, keys, scratch_.weights);
    const ScoreTile<Scalar> d_scores = tile_of(state, keys, scratch_.d_scores);
    prefetcher.spread_over(4 * keys.size() / kMicroRows);
    rebuild(state, keys, needs_d_scores_, prefetcher);
    find_factors(state, weights, d_scores);
    if (sums_.dv != nullptr) {
      layout_.add_to_dv(state, weights, sums_.dv, prefetcher);
    }
    if (sums_.dk != nullptr) {
      layout_.add_to_dk(state, d_scores, sums_.dk, prefetcher);
    }
    if (problem_.dq.data != nullptr) {
      layout_.add_to_dq(state, d_scores, prefetcher);
    }
  }

  void write_dq(State& state) const {
    state.finished = true;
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
    return {tensor, state.panel};
  }

 private:
  [[nodiscard]] i64 index_of(const core::Strided& tensor, RowPlace place, int column = 0) const {
    return tensor.index(task_.sequence, place.head, sequence_.q_start + place.query, column);
  }

  // The state has the type that is computed with.
  [[nodiscard]] Scalar scalar_at(const core::Strided& tensor, RowPlace place,
                                 int column = 0) const {
    return load_as<Scalar>(address_of(tensor, index_of(tensor, place, column)));
  }

  void add_guard_bits(State& state, const RowList& outputs) const {
    if constexpr (std::is_same_v<Scalar, float>) {
      Address d_out[kPanelRows<Scalar>];
      seeing_rows(state, problem_.d_out, outputs.columns, d_out);
      const int columns = padded(outputs.columns);
      float* const output_copy = scratch_.staging;
      float* const d_out_copy = output_copy + kLanes<float> * columns;
      for (int first = 0; first < outputs.count; first += kLanes<float>) {
        read_rows({outputs.tensor, outputs.addresses + first, kLanes<float>, outputs.columns},
                  output_copy, columns);
        read_rows({problem_.d_out, d_out + first, kLanes<float>, outputs.columns}, d_out_copy,
                  columns);
        Floats lost[kLanes<float>];
        for (int row = 0; row < kLanes<float>; ++row) {
          lost[row] =
              state.softmax.is_blind(first + row)
                  ? Floats{}
                  : lost_from_dot(output_copy + row * columns, d_out_copy + row * columns, forward_,
                                  index_of(forward_.state, state.panel.places[first + row]));
        }
        store(state.weighted_sum + first, load(state.weighted_sum + first) + sum_each(lost));
      }
    }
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

  // The transformed scores, dropout's factors, and perhaps the weights' gradients.
  void rebuild(const State& state, Range keys, bool with_gradients, Prefetcher& prefetcher) const {
    const ScoreTile<Scalar> weights = tile_of(state, keys, scratch_.weights);
    const ScoreTile<Scalar> d_scores = tile_of(state, keys, scratch_.d_scores);
    layout_.score(state, weights, prefetcher);
    const core::Sight sight = state.panel.sight(forward_, sequence_, keys);
    gradients_.transform(weights, state.row_terms, sight.masked);
    if (sight.mixed) {
      hide_unlisted(forward_.blocks, weights);
    }
    if (weights.is_at_edge()) {
      hide_outside_band(weights);
    }
    if (with_gradients) {
      layout_.find_weight_gradients(state, d_scores, prefetcher);
    }
    if (variant_.drops_weights()) {
      const ScoreTile<Scalar> factors = tile_of(state, keys, scratch_.spare);
      fill_ones(factors);
      variant_.drop(factors, state.row_terms);
      if (with_gradients) {
        multiply_by(factors, d_scores);
      }
    }
  }

  // From what rebuild() leaves to the packed factors of dV, dK and dQ.
  void find_factors(const State& state, const ScoreTile<Scalar>& weights,
                    const ScoreTile<Scalar>& d_scores) const {
    if constexpr (Packing::kPerWord > 1) {
      if (needs_d_scores_ && !variant_.drops_weights() && !gradients_.passes_back()) {
        return with_vectors(state.panel, [&](auto vectors) {
          state.softmax.template differentiate_and_pack<Packing, vectors()>(
              weights, d_scores.scores, scratch_.spare);
        });
      }
    }
    Scalar* const wanted_d_scores = needs_d_scores_ ? d_scores.scores : nullptr;
    state.softmax.differentiate(weights, wanted_d_scores);
    if (sums_.dv != nullptr && variant_.drops_weights()) {
      multiply_by({state.panel, scratch_.spare, weights.first_key, weights.keys}, weights);
    }
    if (needs_d_scores_) {
      gradients_.pass_back(d_scores, state.row_terms, scratch_.spare);
    }
    layout_.pack(weights, wanted_d_scores);
  }

  // Where a few keys have most of the weight, dP - delta keeps little but dP's rounding errors,
  // unless delta is summed from that very dP. Narrower types have guard bits.
  [[nodiscard]] bool is_peaked(const State& state) const {
    constexpr Scalar kPeakWeight = 0.25;
    bool found = false;
    for (int row = 0; row < state.panel.rows; ++row) {
      found = found || state.softmax.inverse_sum[row] > kPeakWeight;
    }
    return found && forward_.out.type == core::Element::Float32 &&
           (needs_d_scores_ || gradients_.needs_deltas());
  }

  static ScoreTile<Scalar> tile_of(const State& state, Range keys, Scalar* memory) {
    return {state.panel, memory, keys.begin, keys.size()};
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
  core::Sequence sequence_;
  Variant<Scalar> variant_;
  BackwardVariant<Scalar> gradients_;
  bool needs_d_scores_;
};

}  // namespace tilewise::cpu::TILEWISE_ISA
