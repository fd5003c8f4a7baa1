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
        panels_(call, block, scratch, kPanelRows<Scalar>, WideLayout<Packing>::width_for),
        tiles_(panels_.tiles()),
        layout_(problem_, scratch, tiles_.size()) {}

  void run() {
    Visit current = first_visit_from(0);
    layout_.load_keys(*current.tile, current.tile->keys);
    while (!current.panels.empty()) {
      const Visit next = first_visit_from(current.number + 1);
      visit_tile(*current.tile, current.panels, *next.tile);
      current = next;
    }
    for (int index = 0; index < panels_.count(); ++index) {
      PanelState<Scalar>& state = scratch_.panels[index];
      if (!state.started) {  // it sees no key
        panels_.start(state);
      }
      if (!state.finished) {
        finish_panel(state);
      }
    }
  }

 private:
  // A tile is visited for each KV head before the next, as heads are mostly neighbours in memory.
  struct Visit {
    i64 number;
    PanelSet panels;  // none, and no keys, after the last
    KeyTile<Scalar>* tile;
  };

  Visit first_visit_from(i64 number) {
    const int heads = block_.kv_heads.size();
    for (;; ++number) {
      const int tile = tiles_.begin + static_cast<int>(number / heads);
      const int kv_head = block_.kv_heads.begin + static_cast<int>(number % heads);
      const PanelSet panels = panels_.that_see(tile, kv_head);
      if (!panels.empty() || tile >= tiles_.end) {
        return {number, panels, &locate(tile, kv_head)};
      }
    }
  }

  KeyTile<Scalar>& locate(int tile, int kv_head) {
    buffer_ ^= 1;
    KeyTile<Scalar>& located = scratch_.tiles[buffer_];
    panels_.locate(tile, kv_head, kMicroRows, located);
    // A lone panel is done with one copy before the next is made, so it can use the same memory.
    const i64 first_slot = panels_.per_head() == 1 ? 0 : buffer_ * block_.tile_keys;
    located.k_copy = scratch_.keys + first_slot * scratch_.key_stride;
    located.v_copy = scratch_.values + first_slot * scratch_.value_stride;
    return located;
  }

  // Memory traffic hides behind arithmetic: each panel's turn prefetches what is touched right
  // after it, which is a share of the next tile, and perhaps its outputs or the next queries.
  void visit_tile(const KeyTile<Scalar>& current, PanelSet panels, KeyTile<Scalar>& next) {
    PanelState<Scalar>* states = panels_.of_head(current.kv_head);
    const int share_size = round_up(ceil_div(next.keys.size(), panels.size()), kMicroRows);
    Range share{next.keys.begin, next.keys.begin};
    while (!panels.empty()) {
      PanelState<Scalar>& state = states[panels.take_first()];
      const bool finishes = state.panel.seen_by_any.end <= current.keys.end;
      share = {share.end, lesser(share.end + share_size, next.keys.end)};

      Prefetcher prefetcher;
      prefetcher.add(next.key_rows(problem_, share));
      prefetcher.add(next.value_rows(problem_, share));
      if (finishes) {
        prefetcher.add(PanelRows(problem_.out, state.panel).list(problem_.value_dim));
      }
      if (!panels.empty() && !states[panels.first()].started) {
        prefetcher.add(PanelRows(problem_.q, states[panels.first()].panel).list(problem_.head_dim));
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
    prefetcher.spread_over(layout_.prefetch_steps(state.panel, keys.size()));
    const ScoreTile<Scalar> tile{state.panel, scratch_.scores, keys.begin, keys.size()};
    alignas(kCacheLine) Scalar max[kPanelRows<Scalar>];
    layout_.score(state, source, tile, max, prefetcher);
    panels_.template weigh<Packing>(state, tile, max);
    layout_.accumulate(state, source, tile, prefetcher);
  }

  void finish_panel(PanelState<Scalar>& state) const {
    state.finished = true;
    layout_.finish_outputs(state);
    panels_.submit(state);
  }

  const core::AttentionProblem& problem_;
  const Block& block_;
  const Scratch<Scalar>& scratch_;
  BlockPanels<Scalar> panels_;
  Range tiles_;
  WideLayout<Packing> layout_;
  int buffer_ = 0;
};

}  // namespace tilewise::cpu::TILEWISE_ISA
