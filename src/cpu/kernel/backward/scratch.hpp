#pragma once

#include "cpu/kernel/backward/weights.hpp"
#include "cpu/kernel/scratch.hpp"

namespace tilewise::cpu::TILEWISE_ISA {

// One tensor's rows of a panel, as the products read them.
template <class Scalar>
struct BothWays {
  Scalar* by_row;
  Scalar* by_column;
};

// What a panel carries from tile to tile.
template <class Scalar>
struct BackwardPanel {
  Panel<Scalar> panel;
  SavedSoftmax<Scalar> softmax;
  RowTerms<Scalar> row_terms;
  BothWays<Scalar> q;
  BothWays<Scalar> d_out;
  i64 first_row;
  Scalar* dq;                               // by column
  Scalar weighted_sum[kPanelRows<Scalar>];  // of dP, which equals dO · O
  bool peaked;
  bool started;
  bool finished;
};

// One worker's memory. Its size does not depend on sequence lengths.
template <class Scalar>
struct BackwardScratch {
  BackwardScratch(const BackwardCall& call, Arena& arena)
      : key_stride(scratch_stride<Scalar>(call.problem.forward.head_dim)),
        value_stride(scratch_stride<Scalar>(call.problem.forward.value_dim)),
        tile_size(call.tile_keys * kPanelRows<Scalar>),
        panel_size(kPanelRows<Scalar> * (2 * (key_stride + value_stride) + key_stride)),
        panels(arena.take<BackwardPanel<Scalar>>(call.block_panels)),
        panel_memory(arena.take<Scalar>(call.block_panels * panel_size)),
        tiles(arena.take<KeyTile<Scalar>>(2)),
        keys(arena.take<Scalar>(call.tile_keys * key_stride)),
        values(arena.take<Scalar>(call.tile_keys * value_stride)),
        weights(arena.take<Scalar>(tile_size)),
        d_scores(arena.take<Scalar>(tile_size)),
        spare(arena.take<Scalar>(tile_size)),
        staging(
            arena.take<Scalar>(2 * kPanelRows<Scalar> * greater(kMaxTileKeys, core::kMaxHeadDim))),
        paired_keys(arena.take<Scalar>(call.tile_keys * key_stride)),
        part_tiles(arena.take<Scalar>(2 * kMaxParts * tile_size)) {}

  int key_stride;
  int value_stride;
  int tile_size;
  int panel_size;
  BackwardPanel<Scalar>* panels;
  Scalar* panel_memory;
  KeyTile<Scalar>* tiles;  // the current one and the next
  Scalar* keys;
  Scalar* values;
  Scalar* weights;
  Scalar* d_scores;
  Scalar* spare;  // a score tile that no step leaves to the next
  Scalar* staging;
  Scalar* paired_keys;  // for a packing with two scalars to a word
  Scalar* part_tiles;   // each part's operand, and the scores that it was given
};

// The gradients of one sequence and KV head, while they are added up. Null where not needed.
template <class Scalar>
struct HeadSums {
  HeadSums(const BackwardCall& call, const core::Sequence& sequence, int shares, Arena& arena) {
    const core::BackwardProblem& problem = call.problem;
    const auto take = [&](const core::Strided& gradient, i64 rows, int columns) {
      return gradient.data == nullptr ? nullptr : arena.take<Scalar>(rows * padded(columns));
    };
    const int keys = round_up(sequence.keys, call.tile_keys);
    dk = take(problem.dk, keys, problem.forward.head_dim);
    dv = take(problem.dv, keys, problem.forward.value_dim);
    if (shares > 1) {
      const i64 rows =
          round_up<i64>(i64{sequence.queries} * problem.forward.group_size(), kPanelRows<Scalar>);
      dq = take(problem.dq, rows, problem.forward.head_dim);
      deltas = arena.take<Scalar>(rows);
    }
  }

  Scalar* dk;
  Scalar* dv;
  // Between waves, panel after panel.
  Scalar* dq = nullptr;
  Scalar* deltas = nullptr;
};

}  // namespace tilewise::cpu::TILEWISE_ISA
