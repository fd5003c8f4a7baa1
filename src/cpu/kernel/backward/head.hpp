// The loops of one HeadTask. docs/cpu.md explains the schedule.
#pragma once

#include "cpu/kernel/backward/panel.hpp"

namespace tilewise::cpu::TILEWISE_ISA {

template <class Packing>
class HeadBackward {
 public:
  using Scalar = typename Packing::Scalar;

  HeadBackward(const BackwardCall& call, const HeadTask& task,
               const BackwardScratch<Scalar>& scratch, const HeadSums<Scalar>& sums)
      : call_(call),
        forward_(call.problem.forward),
        task_(task),
        scratch_(scratch),
        sums_(sums),
        sequence_(forward_.batch.sequence(task.sequence)),
        rows_(i64{sequence_.queries} * forward_.group_size()),
        layout_(forward_, scratch),
        panels_(call, task, scratch, sums, layout_) {}

  void run() {
    if (task_.wave == 0) {
      clear_sums(sums_.dk, forward_.head_dim);
      clear_sums(sums_.dv, forward_.value_dim);
    }
    const i64 panels =
        ceil_div<i64>(ceil_div<i64>(rows_, kPanelRows<Scalar>) - task_.share, task_.shares);
    const i64 blocks = ceil_div<i64>(panels, call_.block_panels);
    for (i64 block = 0, first = 0; block < blocks; ++block, first += panel_count_) {
      panel_count_ = static_cast<int>((panels - first) / (blocks - block));
      run_block(first);
    }
    if (is_last_wave()) {
      write_sums(sums_.dk, forward_.head_dim, layout_.dk_factor(), call_.problem.dk);
      write_sums(sums_.dv, forward_.value_dim, 1, call_.problem.dv);
    }
  }

 private:
  using State = BackwardPanel<Scalar>;

  [[nodiscard]] bool is_last_wave() const { return task_.wave == task_.shares - 1; }

  // The first tile of this task's hand that is not before `tile`.
  [[nodiscard]] int own_tile(int tile) const {
    const int hand = (task_.share + task_.wave) % task_.shares;
    return ceil_div(tile - hand, task_.shares) * task_.shares + hand;
  }

  // The part of `keys` that is `wanted`, widened to what the micro-kernels can step through.
  static Range trim(Range keys, Range wanted) {
    const Range common{greater(keys.begin, wanted.begin), lesser(keys.end, wanted.end)};
    return common.size() == 0
               ? Range{}
               : Range{common.begin / kMicroRows * kMicroRows, round_up(common.end, kMicroRows)};
  }

  void clear_sums(Scalar* sums, int columns) const {
    const i64 size = call_.tile_keys * padded(columns);
    const int tiles = sums == nullptr ? 0 : ceil_div(sequence_.keys, call_.tile_keys);
    for (int tile = own_tile(0); tile < tiles; tile += task_.shares) {
      fill_zero(sums + tile * size, size);
    }
  }

  // Keys past the sequence's length are written too.
  void write_sums(Scalar* sums, int columns, Scalar factor, const core::Strided& gradient) const {
    if (gradient.data == nullptr) {
      return;
    }
    core::Batch whole = forward_.batch;
    whole.key_lengths = {};
    const int keys = whole.sequence(task_.sequence).keys;
    const int size = call_.tile_keys;
    fill_zero(scratch_.staging, padded(columns));
    for (int first = own_tile(0) * size; first < keys; first += task_.shares * size) {
      for (int key = first; key < lesser(first + size, keys); ++key) {
        Scalar* row = scratch_.staging;
        if (key < sequence_.keys) {
          row = sums + i64{key} * padded(columns);
          scale_row(row, padded(columns), factor);
        }
        write_row(row, columns, gradient,
                  gradient.index(task_.sequence, task_.kv_head, sequence_.k_start + key));
      }
    }
  }

  void lay_out_panel(int slot, i64 panel) {
    const i64 first_row = panel * kPanelRows<Scalar>;
    const auto rows = static_cast<int>(lesser<i64>(rows_ - first_row, kPanelRows<Scalar>));
    State& state = scratch_.panels[slot];
    state.panel.assign(forward_, sequence_, task_.kv_head, first_row, rows,
                       round_up(rows, kLanes<Scalar>));
    Arena arena(scratch_.panel_memory + slot * scratch_.panel_size);
    const auto take = [&](int stride) { return arena.take<Scalar>(kPanelRows<Scalar> * stride); };
    state.q = {take(scratch_.key_stride), take(scratch_.key_stride)};
    state.d_out = {take(scratch_.value_stride), take(scratch_.value_stride)};
    state.dq = sums_.dq == nullptr ? take(scratch_.key_stride)
                                   : sums_.dq + first_row * padded(forward_.head_dim);
    state.started = false;
  }

  void run_block(i64 first_panel) {
    for (int slot = 0; slot < panel_count_; ++slot) {
      lay_out_panel(slot, (first_panel + slot) * task_.shares + task_.share);
    }
    seen_ = {scratch_.panels[0].panel.seen_by_any.begin,
             scratch_.panels[panel_count_ - 1].panel.seen_by_any.end};
    int tile = own_tile(seen_.begin / call_.tile_keys);
    const KeyTile<Scalar>* current = &locate(tile);
    while (panels_.needs_tiles() && current->keys.size() > 0) {
      tile += task_.shares;
      const KeyTile<Scalar>& next = locate(tile);
      visit_tile(*current, next);
      current = &next;
    }
    for (int slot = 0; slot < panel_count_; ++slot) {
      State& state = scratch_.panels[slot];
      if (!state.started && task_.wave == 0) {
        panels_.start(state);
      }
      if (is_last_wave() && call_.problem.dq.data != nullptr) {
        panels_.write_dq(state);
      }
    }
  }

  const KeyTile<Scalar>& locate(int tile) {
    KeyTile<Scalar>& located = scratch_.tiles[tile / task_.shares % 2];
    located.kv_head = task_.kv_head;
    located.keys = trim({tile * call_.tile_keys, (tile + 1) * call_.tile_keys}, seen_);
    locate_keys(forward_, task_.sequence, sequence_, seen_, located);
    return located;
  }

  void visit_tile(const KeyTile<Scalar>& current, const KeyTile<Scalar>& /*next*/) {
    layout_.load_keys(current);
    for (int slot = 0; slot < panel_count_; ++slot) {
      State& state = scratch_.panels[slot];
      const Range keys = trim(current.keys, state.panel.seen_by_any);
      if (keys.size() == 0) {
        continue;
      }
      Prefetcher prefetcher;
      if (!state.started) {
        panels_.start(state);
      }
      panels_.visit(state, keys, prefetcher);
    }
  }

  const BackwardCall& call_;
  const core::AttentionProblem& forward_;
  const HeadTask& task_;
  const BackwardScratch<Scalar>& scratch_;
  const HeadSums<Scalar>& sums_;
  core::Sequence sequence_;
  i64 rows_;
  BackwardLayout<Packing> layout_;
  PanelBackward<Packing> panels_;
  int panel_count_ = 0;  // of the current block
  Range seen_;           // the keys that it sees
};

}  // namespace tilewise::cpu::TILEWISE_ISA
