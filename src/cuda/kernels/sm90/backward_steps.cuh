// What the warps of a backward block must agree on about an item: its steps, and where it ends up.
#pragma once

#include "cuda/kernels/backward_parameters.hpp"
#include "cuda/kernels/sm90/backward_config.hpp"
#include "cuda/tile/tma_store.cuh"

namespace tilewise::kernels::sm90 {

// What the consumers do with their share of a tile's dQ.
enum class DqStep : core::u8 {
  Add,         // leave it in the scratch
  Finish,      // it is all of dQ, so round it
  FinishSums,  // add it to the sums in the scratch, and round them
};

// How many of an item's steps have been added to dQ's sums. None: no items are left.
struct Progress {
  static constexpr int kAll = 0x7fffffff;

  int item = 0;
  int steps = 0;
};

// The tiles of queries that an item has in common with the keys before it, and after it.
struct Neighbours {
  int end_before;
  int begin_after;
};

// Calls visit(member of the group of query heads, step of the walk). In order, tiles go from the
// last to the first, which under a causal mask the keys before have passed soonest.
template <BackwardConfig C, class Visitor>
TILEWISE_INLINE void for_each_step(const BackwardParameters& parameters, const Work& work,
                                   const Visitor& visit) {
  const int heads = C.key_major ? int{parameters.schedule.head_step} : 1;
  const core::Range& tiles = work.walk.tiles;
  if constexpr (C.is_ordered) {
#pragma unroll 1
    for (int step = tiles.end - 1; step >= tiles.begin; --step) {
#pragma unroll 1
      for (int member = 0; member < heads; ++member) {
        visit(member, step);
      }
    }
  } else {
#pragma unroll 1
    for (int member = 0; member < heads; ++member) {
#pragma unroll 1
      for (int step = tiles.begin; step < tiles.end; ++step) {
        visit(member, step);
      }
    }
  }
}

// Where the gradients of up to `count` of an item's rows go, from its row `offset` on.
template <BackwardConfig C>
TILEWISE_INLINE tile::RowSpan result_rows(const BackwardParameters& parameters, const Work& work,
                                          int offset, int count) {
  const int first = work.first_row + offset;
  return {work.batch, C.key_major ? work.head / parameters.schedule.head_step : work.head,
          (C.key_major ? work.sequence.k_start : work.sequence.q_start) + first,
          min(work.rows - first, count)};
}

}  // namespace tilewise::kernels::sm90
