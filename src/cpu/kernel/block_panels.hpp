// What the forward pass does with a block's panels, whatever their layout.
#pragma once

#include "core/tile_walk.hpp"
#include "cpu/kernel/results.hpp"
#include "cpu/kernel/scratch.hpp"

namespace tilewise::cpu::TILEWISE_ISA {

template <class Scalar>
class BlockPanels {
 public:
  // `width_for` gives a panel's width from its rows, which are at most `panel_rows`.
  BlockPanels(const ForwardCall& call, const Block& block, const Scratch<Scalar>& scratch,
              int panel_rows, int (*width_for)(int rows))
      : call_(call),
        problem_(call.problem),
        block_(block),
        scratch_(scratch),
        sequence_(problem_.batch.sequence(block.readers.sequence)),
        variant_(problem_.features),
        per_head_(ceil_div(block.rows, panel_rows)) {
    int rows_before = 0;
    for (int index = 0; index < count(); ++index) {
      const int first_row = index % per_head_ * panel_rows;
      const int rows = lesser(block.rows - first_row, panel_rows);
      PanelState<Scalar>& state = scratch.panels[index];
      state.panel.assign(problem_, block.readers, block.kv_heads.begin + index / per_head_,
                         block.first_row + first_row, rows, width_for(rows));
      state.queries = scratch.queries + rows_before * padded(problem_.head_dim);
      state.outputs = scratch.outputs + rows_before * padded(problem_.value_dim);
      state.started = state.finished = false;
      rows_before += state.panel.width;
    }
    wanted_ = {scratch.panels[0].panel.seen_by_any.begin,
               scratch.panels[per_head_ - 1].panel.seen_by_any.end};
  }

  [[nodiscard]] int per_head() const { return per_head_; }
  [[nodiscard]] int count() const { return block_.kv_heads.size() * per_head_; }

  [[nodiscard]] Range tiles() const {
    return core::walk_between(wanted_, wanted_, block_.tile_keys).tiles;
  }

  // Counted among the KV head's own.
  [[nodiscard]] PanelSet that_see(int tile, int kv_head) const {
    const Range keys{tile * block_.tile_keys, (tile + 1) * block_.tile_keys};
    return PanelSet::where(per_head_, [&](int index) {
      return of_head(kv_head)[index].panel.sight(problem_, sequence_, keys).visited;
    });
  }

  [[nodiscard]] PanelState<Scalar>* of_head(int kv_head) const {
    return scratch_.panels + (kv_head - block_.kv_heads.begin) * per_head_;
  }

  // A tile that no row sees has no keys.
  void locate(int tile, int kv_head, int key_step, KeyTile<Scalar>& located) const {
    located.kv_head = kv_head;
    located.keys =
        trim({tile * block_.tile_keys, (tile + 1) * block_.tile_keys}, wanted_, key_step);
    locate_keys(problem_, block_.readers.sequence, sequence_, wanted_, located);
  }

  // The layout loads the queries.
  void start(PanelState<Scalar>& state) const {
    state.started = true;
    state.softmax.reset();
    variant_.find_row_terms(block_.readers.sequence, state.panel, state.row_terms);
    fill_zero(state.outputs, state.panel.width * padded(problem_.value_dim));
  }

  // From scaled products to packed weights. `max` is as in OnlineSoftmax::update.
  template <class Packing = Unpacked<Scalar>>
  void weigh(PanelState<Scalar>& state, const ScoreTile<Scalar>& tile, const Scalar* max) const {
    const core::Sight sight = state.panel.sight(problem_, sequence_, tile.key_range());
    const bool transformed = variant_.transform(
        {block_.readers.sequence, sequence_, scratch_.operand, scratch_.staging, sight.masked},
        tile, state.row_terms);
    const bool hides = tile.is_at_edge();
    if (hides) {
      hide_outside_band(tile);
    }
    if (sight.mixed) {
      hide_unlisted(problem_.blocks, tile);
    }
    const Scalar* known_max = hides || sight.mixed || transformed ? nullptr : max;
    if (variant_.drops_weights()) {
      state.softmax.template update<Unpacked<Scalar>>(tile, known_max, state.rescale);
      variant_.drop(tile, state.row_terms);
      Packing::pack_lines(tile.scores, tile.keys, tile.panel.width, tile.panel.width, tile.scores);
    } else {
      state.softmax.template update<Packing>(tile, known_max, state.rescale);
    }
  }

  void submit(const PanelState<Scalar>& state) const {
    const Results<Scalar> results(call_, variant_);
    const Panel<Scalar>& panel = state.panel;
    const Scalar* outputs = state.outputs;
    for (int row = 0; row < panel.rows; ++row) {
      results.submit(panel.places[row], block_.part, {state.softmax.row(panel, row), outputs});
      outputs += padded(problem_.value_dim);
    }
  }

 private:
  const ForwardCall& call_;
  const core::AttentionProblem& problem_;
  const Block& block_;
  const Scratch<Scalar>& scratch_;
  core::Sequence sequence_;
  Variant<Scalar> variant_;
  int per_head_;
  Range wanted_;  // the keys that any row sees
};

}  // namespace tilewise::cpu::TILEWISE_ISA
