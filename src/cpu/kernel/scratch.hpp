#pragma once

#include "cpu/kernel/key_tile.hpp"
#include "cpu/kernel/variant.hpp"

namespace tilewise::cpu::TILEWISE_ISA {

// Deals out consecutive pieces of a buffer. Without one, it only counts.
class Arena {
 public:
  explicit Arena(void* buffer = nullptr) : buffer_(static_cast<std::byte*>(buffer)) {}

  template <class T>
  T* take(i64 count) {
    void* piece = buffer_ == nullptr ? nullptr : buffer_ + used_;
    used_ += round_up<std::size_t>(count * sizeof(T), kCacheLine);
    return static_cast<T*>(piece);
  }

  [[nodiscard]] std::size_t used() const { return used_; }

 private:
  std::byte* buffer_;
  std::size_t used_ = 0;
};

// As many as the longest vector has lanes.
inline constexpr int kStagedRows = 16;

// Of one KV head. They have half a wide panel's rows, which leaves room for a tile's own sums.
inline constexpr int kMostNarrowPanels = kPanelVectors;

// What a panel carries from tile to tile.
template <class Scalar>
struct PanelState {
  Panel<Scalar> panel;
  OnlineSoftmax<Scalar> softmax;
  RowTerms<Scalar> row_terms;
  alignas(kCacheLine) Scalar rescale[kPanelRows<Scalar>];  // by lane, for the current tile
  Scalar* queries;
  Scalar* outputs;  // padded rows, once finished
  bool started;
  bool finished;
};

// One worker's memory for the forward pass. Its size does not depend on sequence lengths.
template <class Scalar>
struct Scratch {
  Scratch(const core::AttentionProblem& problem, const Tiling& tiling, Arena& arena)
      : key_stride(scratch_stride<Scalar>(problem.head_dim)),
        value_stride(scratch_stride<Scalar>(problem.value_dim)),
        panels(arena.take<PanelState<Scalar>>(
            greater(tiling.most_rows / kPanelRows<Scalar>, tiling.most_heads * kMostNarrowPanels))),
        tiles(arena.take<KeyTile<Scalar>>(2)),
        queries(arena.take<Scalar>(tiling.most_rows * padded(problem.head_dim))),
        outputs(arena.take<Scalar>(tiling.most_rows * padded(problem.value_dim))),
        keys(arena.take<Scalar>(2 * tiling.most_tile_keys * key_stride)),
        values(arena.take<Scalar>(2 * tiling.most_tile_keys * value_stride)),
        // One wide panel's, or all narrow ones' and a vector.
        scores(arena.take<Scalar>(
            tiling.most_tile_keys *
                greater(kPanelRows<Scalar>, tiling.most_heads * kPanelRows<Scalar> / 2) +
            kLanes<Scalar>)),
        operand(arena.take<Scalar>((tiling.most_tile_keys + kColumnStep) * kPanelRows<Scalar>)),
        staging(arena.take<Scalar>(kStagedRows * greater(kMaxTileKeys, core::kMaxPagedHeadDim))) {}

  int key_stride;
  int value_stride;
  PanelState<Scalar>* panels;
  KeyTile<Scalar>* tiles;  // the current one and the next
  Scalar* queries;
  Scalar* outputs;
  Scalar* keys;
  Scalar* values;
  Scalar* scores;
  Scalar* operand;
  Scalar* staging;  // a few rows, on their way to being transposed or paired
};

}  // namespace tilewise::cpu::TILEWISE_ISA
