// The forward pass over one block with a few narrow panels for each KV head. It is bound by memory,
// so it takes a run of keys for all heads before the next: few places are then being read at a
// time, each in order.
#pragma once

#include "cpu/kernel/block_panels.hpp"
#include "cpu/kernel/narrow.hpp"
#include "cpu/kernel/scale.hpp"

namespace tilewise::cpu::TILEWISE_ISA {

template <class Scalar>
class NarrowForward {
 public:
  NarrowForward(const ForwardCall& call, const Block& block, const Scratch<Scalar>& scratch)
      : problem_(call.problem),
        block_(block),
        scratch_(scratch),
        panels_(call, block, scratch, kNarrowPanelRows<Scalar>, width_for),
        scale_(problem_.scale),
        heads_(block.kv_heads.size()),
        last_width_(scratch.panels[panels_.per_head() - 1].panel.width),
        head_width_((panels_.per_head() - 1) * kNarrowPanelRows<Scalar> + last_width_),
        sums_size_(heads_ * head_width_ * padded(problem_.value_dim)),
        in_place_(has_whole_vectors(problem_.k, problem_.head_dim) &&
                  has_whole_vectors(problem_.v, problem_.value_dim)) {
    for (int panel = 0; panel < panels_.per_head(); ++panel) {
      kernels_[panel] =
          narrow_kernels<Scalar>(in_place_ ? problem_.k.type : core::Element::Float32,
                                 may_unzip(problem_), scratch.panels[panel].panel.width);
    }
  }

  void run() {
    for (int index = 0; index < panels_.count(); ++index) {
      start_panel(scratch_.panels[index]);
    }
    const Range tiles = panels_.tiles();
    int tile = first_seen_from(tiles.begin);
    const KeyTile<Scalar>* current = &locate(tile, scratch_.tiles[0]);
    while (tile < tiles.end) {
      tile = first_seen_from(tile + 1);
      const KeyTile<Scalar>& next = locate(tile, scratch_.tiles[current == scratch_.tiles ? 1 : 0]);
      visit_tile(*current, next);
      current = &next;
    }
    reorder<Zip>(scratch_.outputs, sums_size_);
    for (int index = 0; index < panels_.count(); ++index) {
      panels_.submit(scratch_.panels[index]);
    }
  }

 private:
  // Of all heads together: enough to outlast memory's latency.
  static constexpr int kLeastRunsAhead = 4;
  // Stands for a key or value that must not be read.
  alignas(
      kCacheLine) static constexpr std::byte kZeros[core::kMaxPagedHeadDim * sizeof(Scalar)] = {};

  static int width_for(int rows) {
    int width = 1;
    while (width < rows) {
      width *= 2;
    }
    return width;
  }

  static bool has_whole_vectors(const core::Strided& tensor, int columns) {
    return tensor.column_stride == 1 && columns % kColumnStep == 0 &&
           (std::is_same_v<Scalar, float> || tensor.type == core::Element::Float64);
  }

  // Unzipped columns fall into other chains than a wide panel's.
  static bool may_unzip(const core::AttentionProblem& problem) {
    return problem.head_dim % (2 * kColumnStep) == 0 &&
           problem.value_dim % (2 * kColumnStep) == 0 && !problem.batch_invariant;
  }

  void start_panel(PanelState<Scalar>& state) const {
    const int columns = padded(problem_.head_dim);
    const int size = columns * state.panel.width;
    panels_.start(state);
    Scalar* const rows = scratch_.staging;
    read_rows(PanelRows(problem_.q, state.panel).list(problem_.head_dim), rows, columns);
    Unpacked<Scalar>::scale_words(rows, size, scale_.on_queries);
    reorder<Unzip>(rows, size);
    if (kernels_[0].pack_queries != nullptr) {
      kernels_[0].pack_queries(rows, size);
    }
    Scalar* to = state.queries;
    for (int column = 0; column < columns; column += kLanes<Scalar>) {
      for (int at = column; at < size; at += columns, to += kLanes<Scalar>) {
        store(to, load(rows + at));
      }
    }
  }

  // To or from the order in which the kernels take columns.
  template <template <int> class Pick>
  void reorder(Scalar* rows, int size) const {
    for (int at = 0; kernels_[0].unzips && at < size; at += 2 * kLanes<Scalar>) {
      const Vector<Scalar> first = load(rows + at);
      const Vector<Scalar> second = load(rows + at + kLanes<Scalar>);
      store(rows + at, shuffle<Pick<0>>(first, second));
      store(rows + at + kLanes<Scalar>, shuffle<Pick<1>>(first, second));
    }
  }

  [[nodiscard]] int first_seen_from(int tile) const {
    for (; problem_.is_sparse() && tile < panels_.tiles().end; ++tile) {
      for (int kv_head = block_.kv_heads.begin; kv_head < block_.kv_heads.end; ++kv_head) {
        if (!panels_.that_see(tile, kv_head).empty()) {
          return tile;
        }
      }
    }
    return tile;
  }

  // For the block's first head.
  [[nodiscard]] const KeyTile<Scalar>& locate(int tile, KeyTile<Scalar>& located) const {
    panels_.locate(tile, block_.kv_heads.begin,
                   greater(kLineStep * kLanes<Scalar> / last_width_, kRunKeys), located);
    return located;
  }

  // `panel` counts among the head's own.
  [[nodiscard]] PanelState<Scalar>& state_of(int head, int panel) const {
    return panels_.of_head(block_.kv_heads.begin + head)[panel];
  }

  [[nodiscard]] Scalar* scores_of(int head, int panel, int key = 0) const {
    return scratch_.scores +
           (head * head_width_ + panel * kNarrowPanelRows<Scalar>)*block_.tile_keys +
           key * state_of(head, panel).panel.width;
  }

  // A tile's own sums follow the outputs of all panels.
  [[nodiscard]] Scalar* sums_of(const PanelState<Scalar>& state) const {
    return state.outputs + sums_size_;
  }

  void visit_tile(const KeyTile<Scalar>& tile, const KeyTile<Scalar>& next) const {
    const RowList values = tile.value_rows(problem_, tile.keys);
    for_each_run(tile.key_rows(problem_, tile.keys), values,
                 [&](int head, int panel, int key, const Address* rows, const Address* ahead) {
                   kernels_[panel].score(
                       {rows, ahead, padded(problem_.head_dim), scores_of(head, panel, key),
                        state_of(head, panel).queries},
                       scale_.after_product);
                 });
    for (int head = 0; head < heads_; ++head) {
      for (int panel = 0; panel < panels_.per_head(); ++panel) {
        PanelState<Scalar>& state = state_of(head, panel);
        panels_.weigh(state,
                      {state.panel, scores_of(head, panel), tile.keys.begin, tile.keys.size()},
                      nullptr);
      }
    }
    fill_zero(sums_of(scratch_.panels[0]), sums_size_);
    for_each_run(
        values, next.key_rows(problem_, next.keys),
        [&](int head, int panel, int key, const Address* rows, const Address* ahead) {
          kernels_[panel].accumulate({rows, ahead, padded(problem_.value_dim),
                                      scores_of(head, panel, key), sums_of(state_of(head, panel))});
        });
    for (int index = 0; index < panels_.count(); ++index) {
      add_sums(scratch_.panels[index]);
    }
  }

  void add_sums(const PanelState<Scalar>& state) const {
    const int columns = padded(problem_.value_dim);
    const int width = state.panel.width;
    for (int row = 0; row < width; ++row) {
      const Scalar rescale = state.rescale[row];
      const Scalar* const sums = sums_of(state) + row * kLanes<Scalar>;
      Scalar* const outputs = state.outputs + row * columns;
      for (int at = 0; at < columns; at += kLanes<Scalar>) {
        store(outputs + at, load(outputs + at) * rescale + load(sums + at * width));
      }
    }
  }

  // Calls multiply(head, panel, key, rows, ahead) for each run of `rows` and each panel. `ahead` is
  // a later run of that head, which lies in `following` once `rows` has no more.
  template <class Multiply>
  void for_each_run(const RowList& rows, const RowList& following, const Multiply& multiply) const {
    const int lead = ceil_div(kLeastRunsAhead, heads_) * kRunKeys;
    for (int key = 0; key < rows.count; key += kRunKeys) {
      const int beyond = key + lead - rows.count;
      for (int head = 0; head < heads_; ++head) {
        Address current[kRunKeys];
        Address ahead[kRunKeys];
        find_run(rows, key, head, current);
        if (beyond >= 0 && beyond < following.count) {
          find_run(following, beyond, head, ahead);
        } else {
          find_run(rows, beyond < 0 ? key + lead : key, head, ahead);
        }
        if (!in_place_) {
          copy_and_redirect(rows, current);
        }
        for (int panel = 0; panel < panels_.per_head(); ++panel) {
          multiply(head, panel, key, current, panel == 0 ? ahead : current);
        }
      }
    }
  }

  TILEWISE_INLINE void find_run(const RowList& rows, int key, int head, Address* run) const {
    using Word = std::size_t;
    const auto offset =
        static_cast<Word>(head * rows.tensor.head_stride * core::size_of(rows.tensor.type));
    const Vector<Word> missing = splat(bit_cast<Word>(&kZeros[0]));
    TILEWISE_UNROLL
    for (int at = 0; at < kRunKeys; at += kLanes<Word>) {
      const auto addresses =
          load_as<Vector<Word>>(reinterpret_cast<const Word*>(rows.addresses + key + at));
      store(reinterpret_cast<Word*>(run + at), addresses == 0 ? missing : addresses + offset);
    }
  }

  void copy_and_redirect(const RowList& rows, Address* run) const {
    static_assert(kRunKeys <= kStagedRows);
    const int stride = padded(rows.columns);
    for (int row = 0; row < kRunKeys; ++row) {
      run[row] = run[row] == kZeros ? nullptr : run[row];
    }
    read_rows({rows.tensor, run, kRunKeys, rows.columns}, scratch_.staging, stride);
    for (int row = 0; row < kRunKeys; ++row) {
      run[row] = reinterpret_cast<Address>(scratch_.staging + row * stride);
    }
  }

  const core::AttentionProblem& problem_;
  const Block& block_;
  const Scratch<Scalar>& scratch_;
  BlockPanels<Scalar> panels_;
  SplitScale<Scalar> scale_;
  int heads_;
  int last_width_;  // the other panels of a head are full
  int head_width_;  // of them all
  int sums_size_;   // of all panels' outputs, and so of a tile's own sums
  bool in_place_;
  NarrowKernels<Scalar> kernels_[kMostNarrowPanels];
};

}  // namespace tilewise::cpu::TILEWISE_ISA
