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
        stored_keys_(stored_keys_of(forward_.batch, task.sequence)),
        has_distant_sums_(i64{sequence_.keys} * (forward_.head_dim + forward_.value_dim) >
                          kMostCachedSums),
        unwritten_tile_(own_tile(0)),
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
      run_block(first, is_last_wave() && block == blocks - 1);
    }
    if (is_last_wave()) {
      write_tiles(stored_keys_);
    }
  }

 private:
  using State = BackwardPanel<Scalar>;

  struct Visit {
    int number;
    PanelSet panels;  // none, and no keys, after the last
    const KeyTile<Scalar>* tile;
  };

  // Of each tensor in one turn, so that the prefetcher has room for all.
  static constexpr int kMostPrefetchedKeys = kMaxTileKeys / 4;
  // More of dK's and dV's sums do not stay in the second-level cache beside a block.
  static constexpr i64 kMostCachedSums = (512 << 10) / sizeof(Scalar);

  [[nodiscard]] bool is_last_wave() const { return task_.wave == task_.shares - 1; }

  [[nodiscard]] bool writes_dq() const {
    return is_last_wave() && call_.problem.dq.data != nullptr;
  }

  // Those past the sequence's length too.
  static int stored_keys_of(core::Batch batch, int sequence) {
    batch.key_lengths = {};
    return batch.sequence(sequence).keys;
  }

  // The first tile of this task's hand that is not before `tile`.
  [[nodiscard]] int own_tile(int tile) const {
    const int hand = (task_.share + task_.wave) % task_.shares;
    return ceil_div(tile - hand, task_.shares) * task_.shares + hand;
  }

  void clear_sums(Scalar* sums, int columns) const {
    const i64 size = call_.tile_keys * padded(columns);
    const int tiles = sums == nullptr ? 0 : ceil_div(sequence_.keys, call_.tile_keys);
    for (int tile = own_tile(0); tile < tiles; tile += task_.shares) {
      fill_zero(sums + tile * size, size);
    }
  }

  // This hand's tiles of dK and dV that start before `end_key` and are not written yet.
  void write_tiles(int end_key) {
    const int size = call_.tile_keys;
    for (; unwritten_tile_ * size < end_key; unwritten_tile_ += task_.shares) {
      const Range keys{unwritten_tile_ * size, lesser((unwritten_tile_ + 1) * size, stored_keys_)};
      write_sums(sums_.dk, keys, forward_.head_dim, layout_.dk_factor(), call_.problem.dk);
      write_sums(sums_.dv, keys, forward_.value_dim, 1, call_.problem.dv);
    }
  }

  void write_sums(Scalar* sums, Range keys, int columns, Scalar factor,
                  const core::Strided& gradient) const {
    fill_zero(scratch_.staging, padded(columns));
    for (int key = keys.begin; gradient.data != nullptr && key < keys.end; ++key) {
      Scalar* row = scratch_.staging;
      if (key < sequence_.keys) {
        row = sums + i64{key} * padded(columns);
        scale_row(row, padded(columns), factor);
      }
      write_row(row, columns, gradient, index_of(gradient, key));
    }
  }

  [[nodiscard]] i64 index_of(const core::Strided& gradient, int key) const {
    return gradient.index(task_.sequence, task_.kv_head, sequence_.k_start + key);
  }

  void prefetch_rows(const core::Strided& gradient, Range keys, int columns,
                     Prefetcher& prefetcher) const {
    Address rows[kMostPrefetchedKeys];
    const int count =
        gradient.data == nullptr ? 0 : Range{keys.begin, lesser(keys.end, stored_keys_)}.size();
    for (int row = 0; row < count; ++row) {
      rows[row] = address_of(gradient, index_of(gradient, keys.begin + row));
    }
    prefetcher.add({gradient, rows, count, columns});
  }

  void lay_out_panel(int slot, i64 panel) {
    const i64 first_row = panel * kPanelRows<Scalar>;
    const auto rows = static_cast<int>(lesser<i64>(rows_ - first_row, kPanelRows<Scalar>));
    State& state = scratch_.panels[slot];
    state.panel.assign(forward_, {task_.sequence, nullptr, {0, sequence_.keys}}, task_.kv_head,
                       first_row, rows, round_up(rows, kLanes<Scalar>));
    Arena arena(scratch_.panel_memory + slot * scratch_.panel_size);
    const auto take = [&](int stride) { return arena.take<Scalar>(kPanelRows<Scalar> * stride); };
    state.q = {take(scratch_.key_stride), take(scratch_.key_stride)};
    state.d_out = {take(scratch_.value_stride), take(scratch_.value_stride)};
    state.dq = sums_.dq == nullptr ? take(scratch_.key_stride)
                                   : sums_.dq + first_row * padded(forward_.head_dim);
    state.first_row = first_row;
    panels_.lay_out(state);
  }

  void run_block(i64 first_panel, bool completes_keys) {
    for (int slot = 0; slot < panel_count_; ++slot) {
      lay_out_panel(slot, (first_panel + slot) * task_.shares + task_.share);
    }
    const Range seen{scratch_.panels[0].panel.seen_by_any.begin,
                     scratch_.panels[panel_count_ - 1].panel.seen_by_any.end};
    find_peaked_deltas();
    Visit current = first_visit_from(own_tile(seen.begin / call_.tile_keys), seen);
    while (panels_.needs_tiles() && !current.panels.empty()) {
      const Visit next = first_visit_from(current.number + task_.shares, seen);
      visit_tile(*current.tile, current.panels, *next.tile, completes_keys);
      if (completes_keys) {
        write_tiles(lesser(current.tile->keys.end, stored_keys_));
      }
      current = next;
    }
    for (int slot = 0; slot < panel_count_; ++slot) {
      State& state = scratch_.panels[slot];
      if (!state.started && task_.wave == 0) {
        panels_.start(state);
      }
      if (writes_dq() && !state.finished) {
        panels_.write_dq(state);
      }
    }
  }

  // A pass of its own, over the tiles of every hand.
  void find_peaked_deltas() {
    Range wanted{sequence_.keys, 0};
    for_each_peaked([&](State& state) {
      panels_.start(state);
      wanted = {lesser(wanted.begin, state.panel.seen_by_any.begin), state.panel.seen_by_any.end};
    });
    for (int tile = wanted.begin / call_.tile_keys;
         wanted.size() > 0 && tile * call_.tile_keys < wanted.end; ++tile) {
      PanelSet slots = panels_that_see(tile, true);
      if (slots.empty()) {
        continue;
      }
      const KeyTile<Scalar>& located = locate(tile, wanted);
      layout_.load_keys(located);
      while (!slots.empty()) {
        State& state = scratch_.panels[slots.take_first()];
        panels_.add_to_weighted_sum(state, trim(located.keys, state.panel.seen_by_any, kMicroRows));
      }
    }
    for_each_peaked([&](State& state) { panels_.complete_delta(state); });
  }

  template <class Visitor>
  void for_each_peaked(const Visitor& visit) const {
    for (int slot = 0; slot < panel_count_; ++slot) {
      if (scratch_.panels[slot].peaked) {
        visit(scratch_.panels[slot]);
      }
    }
  }

  const KeyTile<Scalar>& locate(int tile, Range wanted) {
    buffer_ ^= 1;
    KeyTile<Scalar>& located = scratch_.tiles[buffer_];
    located.kv_head = task_.kv_head;
    located.keys = trim({tile * call_.tile_keys, (tile + 1) * call_.tile_keys}, wanted, kMicroRows);
    locate_keys(forward_, task_.sequence, sequence_, wanted, located);
    return located;
  }

  [[nodiscard]] PanelSet panels_that_see(int tile, bool only_peaked = false) const {
    const Range keys{tile * call_.tile_keys, (tile + 1) * call_.tile_keys};
    return PanelSet::where(panel_count_, [&](int slot) {
      const State& state = scratch_.panels[slot];
      return (state.peaked || !only_peaked) && state.panel.sight(forward_, sequence_, keys).visited;
    });
  }

  // Of this hand's tiles. Panels lie apart, so even a band may leave some between them unseen.
  Visit first_visit_from(int tile, Range seen) {
    for (;; tile += task_.shares) {
      const PanelSet slots = panels_that_see(tile);
      if (!slots.empty() || tile * call_.tile_keys >= seen.end) {
        return {tile, slots, &locate(tile, seen)};
      }
    }
  }

  // Memory traffic hides behind arithmetic: each panel's turn prefetches what is touched soon
  // after.
  void visit_tile(const KeyTile<Scalar>& current, PanelSet slots, const KeyTile<Scalar>& next,
                  bool completes_keys) {
    layout_.load_keys(current);
    for (int turn = 0, turns = slots.size(); turn < turns; ++turn) {
      State& state = scratch_.panels[slots.take_first()];
      const auto share_of = [&](Range keys) {
        const int size = lesser(ceil_div(keys.size(), turns), kMostPrefetchedKeys);
        const int first = lesser(keys.begin + turn * size, keys.end);
        return Range{first, lesser(first + size, keys.end)};
      };
      const bool finishes = writes_dq() && state.panel.seen_by_any.end <= current.keys.end;

      Prefetcher prefetcher;
      prefetcher.add(next.key_rows(forward_, share_of(next.keys)));
      prefetcher.add(next.value_rows(forward_, share_of(next.keys)));
      if (has_distant_sums_) {
        prefetcher.add(sums_.dk, share_of(next.keys), padded(forward_.head_dim));
        prefetcher.add(sums_.dv, share_of(next.keys), padded(forward_.value_dim));
      }
      if (completes_keys) {
        prefetch_rows(call_.problem.dk, share_of(current.keys), forward_.head_dim, prefetcher);
        prefetch_rows(call_.problem.dv, share_of(current.keys), forward_.value_dim, prefetcher);
      }
      if (finishes) {
        prefetcher.add(panels_.rows_of(call_.problem.dq, state).list(forward_.head_dim));
      }
      if (!slots.empty() && !scratch_.panels[slots.first()].started) {
        panels_.prefetch_inputs(scratch_.panels[slots.first()], prefetcher);
      }

      if (!state.started) {
        panels_.start(state);
      }
      panels_.visit(state, trim(current.keys, state.panel.seen_by_any, kMicroRows), prefetcher);
      if (finishes) {
        panels_.write_dq(state);
      }
    }
  }

  const BackwardCall& call_;
  const core::AttentionProblem& forward_;
  const HeadTask& task_;
  const BackwardScratch<Scalar>& scratch_;
  const HeadSums<Scalar>& sums_;
  core::Sequence sequence_;
  i64 rows_;
  int stored_keys_;
  bool has_distant_sums_;
  int unwritten_tile_;
  BackwardLayout<Packing> layout_;
  PanelBackward<Packing> panels_;
  int panel_count_ = 0;  // of the current block
  int buffer_ = 0;
};

}  // namespace tilewise::cpu::TILEWISE_ISA
