// The layout for at most half a vector of rows, as in decoding. The head dimension lies along the
// lanes, which rows would leave mostly empty.
#pragma once

#include "cpu/kernel/multiply.hpp"
#include "cpu/kernel/prefetcher.hpp"
#include "cpu/kernel/scale.hpp"
#include "cpu/kernel/scratch.hpp"

namespace tilewise::cpu::TILEWISE_ISA {

template <class ScalarType>
class NarrowLayout {
 public:
  using Scalar = ScalarType;
  static constexpr int kMaxRows = kLanes<Scalar> / 2;

  NarrowLayout(const core::AttentionProblem& problem, const Scratch<Scalar>& scratch)
      : problem_(problem), scratch_(scratch), scale_(problem.scale) {}

  static int width_for(int rows) {
    int width = 1;
    while (width < rows) {
      width *= 2;
    }
    return width;
  }

  static int key_step(const Panel<Scalar>& panel) { return kLineStep * panel.keys_per_line; }

  [[nodiscard]] int prefetch_steps(const Panel<Scalar>& panel, int keys) const {
    return keys / panel.keys_per_line;
  }

  void load_queries(const RowList& rows, const PanelState<Scalar>& state) const {
    read_rows(rows, state.queries, padded(rows.columns));
    scale_.apply_to_queries(state.queries, padded(rows.columns) * rows.count);
  }

  void load_keys(const KeyTile<Scalar>& tile, Range part) const {
    const int first = part.begin - tile.keys.begin;
    read_rows(tile.key_rows(problem_, part), tile.k_copy + first * scratch_.key_stride,
              scratch_.key_stride);
    read_rows(tile.value_rows(problem_, part), tile.v_copy + first * scratch_.value_stride,
              scratch_.value_stride);
  }

  void score(const PanelState<Scalar>& state, const KeyTile<Scalar>& source,
             const ScoreTile<Scalar>& tile, Prefetcher& prefetcher) const {
    with_width(tile.panel, [&](auto width) { score<width()>(state, source, tile, prefetcher); });
  }

  void accumulate(const PanelState<Scalar>& state, const KeyTile<Scalar>& source,
                  const ScoreTile<Scalar>& weights, const Scalar* rescale,
                  Prefetcher& /*prefetcher*/) const {
    with_width(weights.panel, [&](auto width) {
      constexpr int kVectors = lesser(4, kRegisters / 2 / width());
      const int done = accumulate<width(), kVectors>(state, source, weights, rescale, 0);
      accumulate<width(), 1>(state, source, weights, rescale, done);
    });
  }

  [[nodiscard]] const Scalar* output_rows(const PanelState<Scalar>& state,
                                          int /*first_row*/) const {
    return state.outputs;
  }

 private:
  template <int Width = kMaxRows, class Function>
  TILEWISE_INLINE static void with_width(const Panel<Scalar>& panel, const Function& function) {
    if (panel.width == Width) {
      function(std::integral_constant<int, Width>{});
    } else if constexpr (Width > 1) {
      with_width<Width / 2>(panel, function);
    }
  }

  template <int Width>
  [[gnu::noinline]] void score(const PanelState<Scalar>& state, const KeyTile<Scalar>& source,
                               const ScoreTile<Scalar>& tile, Prefetcher& prefetcher) const {
    constexpr int kKeys = kLanes<Scalar> / Width;
    const i64 stride = scratch_.key_stride;
    const int columns = padded(problem_.head_dim);
    const Scalar* keys = source.k_copy + (tile.first_key - source.keys.begin) * stride;
    for (int first = 0; first < tile.keys; first += kKeys, keys += kKeys * stride) {
      prefetcher.step();
      Vector<Scalar> sums[kLanes<Scalar>] = {};
      for (int column = 0; column < columns; column += kLanes<Scalar>) {
        TILEWISE_UNROLL
        for (int lane = 0; lane < kLanes<Scalar>; ++lane) {
          sums[lane] += load(keys + lane / Width * stride + column) *
                        load(state.queries + lane % Width * columns + column);
        }
      }
      store(tile.scores + first * Width, sum_each(sums) * scale_.after_product);
    }
  }

  // Goes as far as whole groups of vectors reach, and returns the column there.
  template <int Width, int Vectors>
  [[gnu::noinline]] int accumulate(const PanelState<Scalar>& state, const KeyTile<Scalar>& source,
                                   const ScoreTile<Scalar>& weights, const Scalar* rescale,
                                   int column) const {
    const i64 stride = scratch_.value_stride;
    const int columns = padded(problem_.value_dim);
    const Scalar* values = source.v_copy + (weights.first_key - source.keys.begin) * stride;
    for (; column + Vectors * kLanes<Scalar> <= columns; column += Vectors * kLanes<Scalar>) {
      Scalar* const outputs = state.outputs + column;
      multiply<MultiplyAdd<Scalar>, Width, Vectors>(
          {weights.scores, 1, Width, values + column, stride, weights.keys},
          [=](int row, int vector, Vector<Scalar> sum) TILEWISE_INLINE_LAMBDA {
            Scalar* const output = outputs + row * columns + vector * kLanes<Scalar>;
            store(output, load(output) * rescale[row] + sum);
          });
    }
    return column;
  }

  const core::AttentionProblem& problem_;
  const Scratch<Scalar>& scratch_;
  SplitScale<Scalar> scale_;
};

}  // namespace tilewise::cpu::TILEWISE_ISA
