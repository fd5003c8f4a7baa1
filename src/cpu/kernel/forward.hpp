// The forward pass over one block. docs/cpu.md explains the schedule.
#pragma once

#include "core/tile_walk.hpp"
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
    for (int index = 0; index < panel_count_; ++index) {
      start_panel(index);
    }
    const Range tiles = walk();
    locate(tiles, tiles.begin);
    for (int tile = tiles.begin; tile < tiles.end; ++tile) {
      const KeyTile& current = scratch_.tiles[tile % 2];
      layout_.load_tile(current);
      Prefetcher prefetcher(problem_, locate(tiles, tile + 1),
                            panel_count_ * layout_.prefetch_steps(first(), current.keys.size()));
      for (int index = 0; index < panel_count_; ++index) {
        attend(scratch_.panels[index], current.keys, prefetcher);
      }
    }
    for (int index = 0; index < panel_count_; ++index) {
      finish_panel(scratch_.panels[index]);
    }
  }

 private:
  [[nodiscard]] const Panel<Scalar>& first() const { return scratch_.panels[0].panel; }
  [[nodiscard]] const Panel<Scalar>& last() const {
    return scratch_.panels[panel_count_ - 1].panel;
  }

  void start_panel(int index) {
    const int first_row = index * kPanelRows<Scalar>;
    const int rows = lesser(block_.rows - first_row, kPanelRows<Scalar>);
    PanelState<Scalar>& state = scratch_.panels[index];
    Panel<Scalar>& panel = state.panel;
    panel.assign(problem_, sequence_, block_, first_row, rows, Layout::width_for(rows));
    state.softmax.reset();
    variant_.find_row_terms(block_.sequence, panel, state.row_terms);
    state.queries = scratch_.queries + first_row * padded(problem_.head_dim);
    state.outputs = scratch_.outputs + first_row * padded(problem_.value_dim);
    fill_zero(state.outputs, panel.width * padded(problem_.value_dim));

    Address addresses[kPanelRows<Scalar>];
    for (int row = 0; row < panel.width; ++row) {
      const RowPlace place = panel.places[row];
      addresses[row] = address_of(problem_.q, problem_.q.index(block_.sequence, place.head,
                                                               sequence_.q_start + place.query));
    }
    layout_.load_queries({problem_.q, addresses, panel.width, problem_.head_dim}, state);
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

  const KeyTile& locate(Range tiles, int tile) {
    const int size = call_.tiling.tile_keys;
    const Range wanted{first().seen_by_any.begin, last().seen_by_any.end};
    KeyTile& located = scratch_.tiles[tile % 2];
    located.keys = tiles.contains(tile) ? trim({tile * size, (tile + 1) * size}, wanted) : Range{};
    locate_keys(problem_, block_, sequence_, wanted, located);
    return located;
  }

  void attend(PanelState<Scalar>& state, Range tile_keys, Prefetcher& prefetcher) {
    const Range keys = trim(tile_keys, state.panel.seen_by_any);
    if (keys.size() == 0) {
      return;
    }
    const ScoreTile<Scalar> tile{state.panel, scratch_.scores, keys.begin, keys.size()};
    alignas(kCacheLine) Scalar rescale[kPanelRows<Scalar>];
    layout_.score(state, tile, prefetcher);
    variant_.transform({block_.sequence, sequence_, scratch_.operand, scratch_.staging}, tile,
                       state.row_terms);
    if (overlap(keys, state.panel.seen_by_all).size() < keys.size()) {
      hide_outside_band(tile);
    }
    state.softmax.update(tile, rescale);
    layout_.accumulate(state, tile, rescale, prefetcher);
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
  int panel_count_;
};

}  // namespace tilewise::cpu::TILEWISE_ISA
