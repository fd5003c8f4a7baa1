// The forward pass over one block. docs/cpu.md explains the schedule.
#pragma once

#include "core/tile_walk.hpp"
#include "cpu/kernel/prefetcher.hpp"
#include "cpu/kernel/results.hpp"
#include "cpu/kernel/scratch.hpp"

namespace tilewise::cpu::TILEWISE_ISA {

template <class Layout>
class BlockForward {
 public:
  using Scalar = typename Layout::Scalar;

  BlockForward(const ForwardCall& call, const Block& block, const Scratch<Scalar>& scratch)
      : call_(call),
        problem_(call.problem),
        block_(block),
        scratch_(scratch),
        sequence_(problem_.batch.sequence(block.sequence)),
        variant_(problem_.features),
        layout_(problem_, scratch),
        panel_count_(ceil_div(block.rows, kPanelRows<Scalar>)) {}

  void run() {
    const int heads = block_.kv_heads.size();
    for (int index = 0; index < heads * panel_count_; ++index) {
      lay_out_panel(index);
    }
    tiles_ = walk();
    KeyTile<Scalar>* current = &locate(0);
    layout_.load_keys(*current, current->keys);
    for (i64 visit = 0; visit < i64{tiles_.size()} * heads; ++visit) {
      KeyTile<Scalar>& next = locate(visit + 1);
      visit_tile(*current, next);
      current = &next;
    }
    for (int index = 0; index < heads * panel_count_; ++index) {
      if (PanelState<Scalar>& state = scratch_.panels[index]; !state.started) {  // it sees no key
        start_panel(state);
        finish_panel(state);
      }
    }
  }

 private:
  [[nodiscard]] const Panel<Scalar>& first() const { return scratch_.panels[0].panel; }
  [[nodiscard]] const Panel<Scalar>& last() const {
    return scratch_.panels[panel_count_ - 1].panel;
  }

  void lay_out_panel(int index) {
    const int first_row = index % panel_count_ * kPanelRows<Scalar>;
    const int rows = lesser(block_.rows - first_row, kPanelRows<Scalar>);
    PanelState<Scalar>& state = scratch_.panels[index];
    state.panel.assign(problem_, sequence_, block_.kv_heads.begin + index / panel_count_,
                       block_.first_row + first_row, rows, Layout::width_for(rows));
    state.queries = scratch_.queries + index * kPanelRows<Scalar> * padded(problem_.head_dim);
    state.outputs = scratch_.outputs + index * kPanelRows<Scalar> * padded(problem_.value_dim);
    state.started = false;
  }

  [[nodiscard]] PanelRows<Scalar> rows_of(const core::Strided& tensor,
                                          const Panel<Scalar>& panel) const {
    return {tensor, panel, tensor.index(block_.sequence, 0, sequence_.q_start)};
  }

  void start_panel(PanelState<Scalar>& state) {
    state.started = true;
    state.softmax.reset();
    variant_.find_row_terms(block_.sequence, state.panel, state.row_terms);
    fill_zero(state.outputs, state.panel.width * padded(problem_.value_dim));
    layout_.load_queries(rows_of(problem_.q, state.panel).list(problem_.head_dim), state);
  }

  // Splits share out the whole sequence's tiles, so that a row's shares are the same in any block.
  [[nodiscard]] Range walk() const {
    const int size = call_.tiling.tile_keys;
    const Range queries{first().places[0].query, last().places[last().rows - 1].query + 1};
    return overlap(core::walk_keys(problem_.band, sequence_, queries, size).tiles,
                   core::walk_keys(problem_.band, sequence_, {0, sequence_.queries}, size)
                       .split(block_.split, call_.tiling.splits)
                       .tiles);
  }

  static Range overlap(Range a, Range b) {
    return {greater(a.begin, b.begin), lesser(a.end, b.end)};
  }

  // The part of `keys` that is `wanted`, widened to what the micro-kernels can step through.
  [[nodiscard]] Range trim(Range keys, Range wanted) const {
    const Range common = overlap(keys, wanted);
    const int step = Layout::key_step(first());
    return common.size() == 0 ? Range{}
                              : Range{common.begin / step * step, round_up(common.end, step)};
  }

  // A tile is visited for each KV head before the next, as heads are mostly neighbours in memory.
  KeyTile<Scalar>& locate(i64 visit) {
    const int size = call_.tiling.tile_keys;
    const int tile = tiles_.begin + static_cast<int>(visit / block_.kv_heads.size());
    const Range wanted{first().seen_by_any.begin, last().seen_by_any.end};
    KeyTile<Scalar>& located = scratch_.tiles[visit % 2];
    located.kv_head = block_.kv_heads.begin + static_cast<int>(visit % block_.kv_heads.size());
    located.keys = tiles_.contains(tile) ? trim({tile * size, (tile + 1) * size}, wanted) : Range{};
    // A lone panel is done with one copy before the next is made, so it can use the same memory.
    const i64 first_slot = panel_count_ == 1 ? 0 : visit % 2 * size;
    located.k_copy = scratch_.keys + first_slot * scratch_.key_stride;
    located.v_copy = scratch_.values + first_slot * scratch_.value_stride;
    locate_keys(problem_, block_.sequence, sequence_, wanted, located);
    return located;
  }

  // They are consecutive, as the band only moves forwards.
  [[nodiscard]] Range panels_that_see(Range keys) const {
    Range found{panel_count_, 0};
    for (int index = 0; index < panel_count_; ++index) {
      if (overlap(keys, scratch_.panels[index].panel.seen_by_any).size() > 0) {
        found = {lesser(found.begin, index), index + 1};
      }
    }
    return found;
  }

  // Memory traffic hides behind arithmetic: each panel's turn prefetches what is touched right
  // after it, which is a share of the next tile, and perhaps its outputs or the next queries.
  void visit_tile(const KeyTile<Scalar>& current, KeyTile<Scalar>& next) {
    PanelState<Scalar>* states =
        scratch_.panels + (current.kv_head - block_.kv_heads.begin) * panel_count_;
    const int end_key = tiles_.end * call_.tiling.tile_keys;
    const Range panels = panels_that_see(current.keys);
    const int share_size = round_up(ceil_div(next.keys.size(), panels.size()), kMicroRows);
    Range share{next.keys.begin, next.keys.begin};
    for (int index = panels.begin; index < panels.end; ++index) {
      PanelState<Scalar>& state = states[index];
      const bool finishes = lesser(state.panel.seen_by_any.end, end_key) <= current.keys.end;
      share = {share.end, lesser(share.end + share_size, next.keys.end)};

      Prefetcher prefetcher;
      prefetcher.add(next.key_rows(problem_, share));
      prefetcher.add(next.value_rows(problem_, share));
      if (finishes) {
        prefetcher.add(rows_of(problem_.out, state.panel).list(problem_.value_dim));
      }
      if (index + 1 < panels.end && !states[index + 1].started) {
        prefetcher.add(rows_of(problem_.q, states[index + 1].panel).list(problem_.head_dim));
      }

      if (!state.started) {
        start_panel(state);
      }
      attend(state, current, prefetcher);
      if (finishes) {
        finish_panel(state);
      }
      layout_.load_keys(next, share);
    }
  }

  void attend(PanelState<Scalar>& state, const KeyTile<Scalar>& source, Prefetcher& prefetcher) {
    const Range keys = trim(source.keys, state.panel.seen_by_any);
    prefetcher.spread_over(layout_.prefetch_steps(state.panel, keys.size()));
    const ScoreTile<Scalar> tile{state.panel, scratch_.scores, keys.begin, keys.size()};
    alignas(kCacheLine) Scalar rescale[kPanelRows<Scalar>];
    alignas(kCacheLine) Scalar max[kPanelRows<Scalar>];
    layout_.score(state, source, tile, max, prefetcher);
    variant_.transform({block_.sequence, sequence_, scratch_.operand, scratch_.staging}, tile,
                       state.row_terms);
    const bool hides = overlap(keys, state.panel.seen_by_all).size() < keys.size();
    if (hides) {
      hide_outside_band(tile);
    }
    state.softmax.update(tile, hides || variant_.transforms() ? nullptr : max, rescale);
    variant_.drop(tile, state.row_terms);
    layout_.accumulate(state, source, tile, rescale, prefetcher);
  }

  void finish_panel(const PanelState<Scalar>& state) const {
    const Results<Scalar> results(call_, block_, variant_);
    const Panel<Scalar>& panel = state.panel;
    for (int first_row = 0; first_row < panel.rows; first_row += kLanes<Scalar>) {
      const Scalar* output = layout_.output_rows(state, first_row);
      for (int row = first_row; row < lesser(first_row + kLanes<Scalar>, panel.rows); ++row) {
        results.submit(panel.places[row], {state.softmax.row(panel, row), output});
        output += padded(problem_.value_dim);
      }
    }
  }

  const ForwardCall& call_;
  const core::AttentionProblem& problem_;
  const Block& block_;
  const Scratch<Scalar>& scratch_;
  core::Sequence sequence_;
  Variant<Scalar> variant_;
  Layout layout_;
  int panel_count_;  // of one KV head
  Range tiles_;
};

}  // namespace tilewise::cpu::TILEWISE_ISA
