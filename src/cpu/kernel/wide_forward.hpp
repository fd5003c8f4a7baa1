// The forward pass over one block of many rows. docs/cpu.md explains the schedule.
#pragma once

#include "cpu/kernel/block_panels.hpp"
#include "cpu/kernel/wide.hpp"

namespace tilewise::cpu::TILEWISE_ISA {

template <class Packing>
class WideForward {
 public:
  using Scalar = typename Packing::Scalar;

  WideForward(const ForwardCall& call, const Block& block, const Scratch<Scalar>& scratch)
      : problem_(call.problem),
        block_(block),
        scratch_(scratch),
        panels_(call, block, scratch, WideLayout<Packing>::width_for),
        layout_(problem_, scratch),
        tiles_(panels_.tiles()) {}

  void run() {
    KeyTile<Scalar>* current = &locate(0);
    layout_.load_keys(*current, current->keys);
    for (i64 visit = 0; visit < i64{tiles_.size()} * block_.kv_heads.size(); ++visit) {
      KeyTile<Scalar>& next = locate(visit + 1);
      visit_tile(*current, next);
      current = &next;
    }
    for (int index = 0; index < panels_.count(); ++index) {
      if (PanelState<Scalar>& state = scratch_.panels[index]; !state.started) {  // it sees no key
        panels_.start(state);
        finish_panel(state);
      }
    }
  }

 private:
  // A tile is visited for each KV head before the next, as heads are mostly neighbours in memory.
  KeyTile<Scalar>& locate(i64 visit) {
    const int heads = block_.kv_heads.size();
    KeyTile<Scalar>& located = scratch_.tiles[visit % 2];
    panels_.locate(tiles_.begin + static_cast<int>(visit / heads),
                   block_.kv_heads.begin + static_cast<int>(visit % heads), kMicroRows, located);
    // A lone panel is done with one copy before the next is made, so it can use the same memory.
    const i64 first_slot = panels_.per_head() == 1 ? 0 : visit % 2 * block_.tile_keys;
    located.k_copy = scratch_.keys + first_slot * scratch_.key_stride;
    located.v_copy = scratch_.values + first_slot * scratch_.value_stride;
    return located;
  }

  // They are consecutive, as the band only moves forwards.
  [[nodiscard]] Range panels_that_see(Range keys) const {
    Range found{panels_.per_head(), 0};
    for (int index = 0; index < panels_.per_head(); ++index) {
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
        scratch_.panels + (current.kv_head - block_.kv_heads.begin) * panels_.per_head();
    const Range panels = panels_that_see(current.keys);
    const int share_size = round_up(ceil_div(next.keys.size(), panels.size()), kMicroRows);
    Range share{next.keys.begin, next.keys.begin};
    for (int index = panels.begin; index < panels.end; ++index) {
      PanelState<Scalar>& state = states[index];
      const bool finishes = state.panel.seen_by_any.end <= current.keys.end;
      share = {share.end, lesser(share.end + share_size, next.keys.end)};

      Prefetcher prefetcher;
      prefetcher.add(next.key_rows(problem_, share));
      prefetcher.add(next.value_rows(problem_, share));
      if (finishes) {
        prefetcher.add(PanelRows(problem_.out, state.panel).list(problem_.value_dim));
      }
      if (index + 1 < panels.end && !states[index + 1].started) {
        prefetcher.add(PanelRows(problem_.q, states[index + 1].panel).list(problem_.head_dim));
      }

      if (!state.started) {
        panels_.start(state);
        layout_.load_queries(PanelRows(problem_.q, state.panel).list(problem_.head_dim), state);
      }
      attend(state, current, prefetcher);
      if (finishes) {
        finish_panel(state);
      }
      layout_.load_keys(next, share);
    }
  }

  void attend(PanelState<Scalar>& state, const KeyTile<Scalar>& source, Prefetcher& prefetcher) {
    const Range keys = trim(source.keys, state.panel.seen_by_any, kMicroRows);
    prefetcher.spread_over(layout_.prefetch_steps(keys.size()));
    const ScoreTile<Scalar> tile{state.panel, scratch_.scores, keys.begin, keys.size()};
    alignas(kCacheLine) Scalar max[kPanelRows<Scalar>];
    layout_.score(state, source, tile, max, prefetcher);
    panels_.weigh(state, tile, max);
    layout_.accumulate(state, source, tile, state.rescale, prefetcher);
  }

  void finish_panel(const PanelState<Scalar>& state) const {
    for (int first_row = 0; first_row < state.panel.rows; first_row += kLanes<Scalar>) {
      panels_.submit(state, first_row, layout_.output_rows(state, first_row));
    }
  }

  const core::AttentionProblem& problem_;
  const Block& block_;
  const Scratch<Scalar>& scratch_;
  BlockPanels<Scalar> panels_;
  WideLayout<Packing> layout_;
  Range tiles_;
};

}  // namespace tilewise::cpu::TILEWISE_ISA
