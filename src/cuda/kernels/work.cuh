// How a block takes its items of work, and a warp its rows of one.
#pragma once

#include "cuda/kernels/visit.cuh"

namespace tilewise::kernels {

TILEWISE_INLINE core::u32 claim_item(core::u32* claimed) {
  return __shfl_sync(ptx::kAllLanes, ptx::lane() == 0 ? atomicAdd(claimed, 1U) : 0, 0);
}

// Calls handle(item) for this block's items. `claimed` counts those taken after each block's
// first; without it they are dealt out in turn. A block that may start late claims its first too.
// It may stop after its `last`.
template <class Handler>
TILEWISE_INLINE void for_each_claimed(core::u32 items, core::u32* claimed, const Handler& handle,
                                      bool claims_first = false, const core::u32* last = nullptr) {
  for (core::u32 item = claims_first ? claim_item(claimed) : blockIdx.x; item < items;
       item += claims_first ? 0 : gridDim.x) {
    handle(item);
    if (last != nullptr && ptx::any_lane(item >= *last)) {
      return;
    }
    if (claims_first || claimed != nullptr) {
      item = claim_item(claimed);
    }
  }
}

template <bool kListed>
TILEWISE_INLINE core::u32 item_at(const TileLists& lists, core::u32 rank) {
  return kListed ? lists.order[rank] : rank;
}

// Finds the work of the item that is taken at this rank. False if it stands for no rows.
template <bool kListed, Side kSide, class Parameters>
TILEWISE_INLINE bool find_work(const Parameters& parameters, const core::AttentionProblem& problem,
                               core::u32 rank, core::u32 turn, int tile_rows, int tile_columns,
                               Work& work) {
  const Schedule& schedule = parameters.schedule;
  const core::u32 item = item_at<kListed>(parameters.lists, rank);
  if (!schedule.locate<kSide>(problem, item, tile_rows, work, turn)) {
    return false;
  }
  work.walk = schedule.split_of(
      work, kListed ? parameters.lists.walk(item * schedule.turns() + turn)
                    : schedule.walk<kSide>(problem.band, work, tile_rows, tile_columns));
  return true;
}

// For a whole block. What is seldom needed can then be read again, and takes no registers.
template <class Kept>
TILEWISE_INLINE const Kept& keep_in_shared(const Kept& work, core::u8* place) {
  Kept& kept = *reinterpret_cast<Kept*>(place);
  if (threadIdx.x == 0) {
    kept = work;
  }
  __syncthreads();
  return kept;
}

TILEWISE_INLINE core::TileWalk uniform_walk(const Work& work) {
  return {{ptx::uniform(work.walk.tiles.begin), ptx::uniform(work.walk.tiles.end)},
          {ptx::uniform(work.walk.full.begin), ptx::uniform(work.walk.full.end)}};
}

// `part` counts the tile's rows by sixteens.
TILEWISE_INLINE tile::ThreadRows thread_rows(const Work& work, int part, core::u32 pack = 1) {
  return tile::ThreadRows::of(work.batch, work.sequence, work.head,
                              work.first_row + part * tile::kWarpRows, work.rows, pack);
}

}  // namespace tilewise::kernels
