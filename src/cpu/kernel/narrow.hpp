// The layout for at most half a vector of rows, as in decoding. The head dimension lies along the
// lanes, which rows would leave mostly empty. Each key is used once, so it is read where it lies.
#pragma once

#include "cpu/kernel/codecs.hpp"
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
    return keys / panel.keys_per_line +
           keys / kLineStep *
               (padded(problem_.value_dim) / (vectors_for(panel.width) * kLanes<Scalar>));
  }

  void load_queries(const RowList& rows, const PanelState<Scalar>& state) const {
    read_rows(rows, state.queries, padded(rows.columns));
    scale_.apply_to_queries(state.queries, padded(rows.columns) * rows.count);
  }

  // A block has one narrow panel to a KV head, so `part` is always the whole tile.
  void load_keys(KeyTile<Scalar>& tile, Range part) const {
    const RowList keys = tile.key_rows(problem_, part);
    const RowList values = tile.value_rows(problem_, part);
    tile.in_place = tile.located == part.size() && whole_vectors(keys) && whole_vectors(values);
    if (!tile.in_place) {
      copy_and_redirect(keys, tile.k_copy, scratch_.key_stride, tile.k);
      copy_and_redirect(values, tile.v_copy, scratch_.value_stride, tile.v);
    }
  }

  void score(const PanelState<Scalar>& state, const KeyTile<Scalar>& source,
             const ScoreTile<Scalar>& tile, Scalar* max, Prefetcher& prefetcher) const {
    specialised(source, tile.panel, [&]<class Codec>(Codec /*codec*/, auto width) {
      score<Codec, width()>(state, source.k + (tile.first_key - source.keys.begin), tile, max,
                            prefetcher);
    });
  }

  void accumulate(const PanelState<Scalar>& state, const KeyTile<Scalar>& source,
                  const ScoreTile<Scalar>& weights, const Scalar* rescale,
                  Prefetcher& prefetcher) const {
    const Address* values = source.v + (weights.first_key - source.keys.begin);
    specialised(source, weights.panel, [&]<class Codec>(Codec /*codec*/, auto width) {
      constexpr int kVectors = vectors_for(width());
      const int columns = padded(problem_.value_dim);
      int column = 0;
      for (; column + kVectors * kLanes<Scalar> <= columns; column += kVectors * kLanes<Scalar>) {
        accumulate<Codec, width(), kVectors>(state, values, weights, rescale, column, prefetcher);
      }
      for (; column < columns; column += kLanes<Scalar>) {
        accumulate<Codec, width(), 1>(state, values, weights, rescale, column, prefetcher);
      }
    });
  }

  [[nodiscard]] const Scalar* output_rows(const PanelState<Scalar>& state,
                                          int /*first_row*/) const {
    return state.outputs;
  }

 private:
  struct Unconverted {
    using Stored = Scalar;
    TILEWISE_INLINE static Vector<Scalar> widen(Address from) {
      return load_as<Vector<Scalar>>(from);
    }
  };

  // How many vectors of each output row are summed at once.
  static constexpr int vectors_for(int width) { return lesser(4, kRegisters / 2 / width); }

  static bool whole_vectors(const RowList& rows) {
    return rows.tensor.type != core::Element::Float8E4M3 && rows.tensor.column_stride == 1 &&
           rows.columns % kColumnStep == 0;
  }

  static void copy_and_redirect(const RowList& rows, Scalar* copy, int stride, Address* addresses) {
    read_rows(rows, copy, stride);
    for (int row = 0; row < rows.count; ++row) {
      addresses[row] = reinterpret_cast<Address>(copy + row * stride);
    }
  }

  // Calls function(codec, width) with both as types.
  template <int Width = kMaxRows, class Function>
  TILEWISE_INLINE void specialised(const KeyTile<Scalar>& source, const Panel<Scalar>& panel,
                                   const Function& function) const {
    if constexpr (Width > 1) {
      if (panel.width < Width) {
        return specialised<Width / 2>(source, panel, function);
      }
    }
    constexpr std::integral_constant<int, Width> kWidth;
    if constexpr (std::is_same_v<Scalar, float>) {
      if (source.in_place && problem_.k.type == core::Element::BFloat16) {
        return function(BFloat16{}, kWidth);
      }
      if (source.in_place && problem_.k.type == core::Element::Float16) {
        return function(Float16{}, kWidth);
      }
    }
    function(Unconverted{}, kWidth);
  }

  template <class Codec>
  TILEWISE_INLINE static Vector<Scalar> read(Address row, i64 column) {
    return Codec::widen(row + column * sizeof(typename Codec::Stored));
  }

  template <class Codec, int Width>
  [[gnu::noinline]] void score(const PanelState<Scalar>& state, const Address* keys,
                               const ScoreTile<Scalar>& tile, Scalar* max,
                               Prefetcher& prefetcher) const {
    constexpr int kKeys = kLanes<Scalar> / Width;
    const i64 columns = padded(problem_.head_dim);
    Vector<Scalar> greatest = splat(-Math<Scalar>::kInfinity);
    for (int first = 0; first < tile.keys; first += kKeys) {
      prefetcher.step();
      Vector<Scalar> sums[kLanes<Scalar>];
      clear(sums);
      i64 column = 0;
      do {
        TILEWISE_UNROLL
        for (int lane = 0; lane < kLanes<Scalar>; ++lane) {
          sums[lane] += read<Codec>(keys[first + lane / Width], column) *
                        load(state.queries + lane % Width * columns + column);
        }
        column += kLanes<Scalar>;
      } while (column != columns);
      const Vector<Scalar> scores = sum_each(sums) * scale_.after_product;
      store(tile.scores + first * Width, scores);
      greatest = Math<Scalar>::max(greatest, scores);
    }
    store(max, greatest);
  }

  template <class Codec, int Width, int Vectors>
  [[gnu::noinline]] void accumulate(const PanelState<Scalar>& state, const Address* values,
                                    const ScoreTile<Scalar>& weights, const Scalar* rescale,
                                    int column, Prefetcher& prefetcher) const {
    Vector<Scalar> sums[Width * Vectors];
    clear(sums);
    const Scalar* weight = weights.scores;
    for (int key = 0, keys = weights.keys; key < keys; ++key, weight += Width) {
      if (key % kLineStep == 0) {
        prefetcher.step();
      }
      TILEWISE_UNROLL
      for (int at = 0; at < Width * Vectors; ++at) {
        sums[at] += read<Codec>(values[key], column + i64{at / Width} * kLanes<Scalar>) *
                    weight[at % Width];
      }
    }
    Scalar* const outputs = state.outputs + column;
    const int columns = padded(problem_.value_dim);
    TILEWISE_UNROLL
    for (int at = 0; at < Width * Vectors; ++at) {
      Scalar* const output = outputs + at % Width * columns + at / Width * kLanes<Scalar>;
      store(output, load(output) * rescale[at % Width] + sums[at]);
    }
  }

  const core::AttentionProblem& problem_;
  const Scratch<Scalar>& scratch_;
  SplitScale<Scalar> scale_;
};

}  // namespace tilewise::cpu::TILEWISE_ISA
