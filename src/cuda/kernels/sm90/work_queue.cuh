// How a persistent block shares out its work: one warp claims items, and announces each to the
// rest.
#pragma once

#include "cuda/kernels/schedule.hpp"
#include "cuda/kernels/sm90/limits.hpp"
#include "cuda/tile/layout.hpp"
#include "cuda/tile/pipeline.cuh"
#include "cuda/tile/thread_rows.cuh"

namespace tilewise::kernels::sm90 {

struct WorkQueue {
  Work slots[kWorkSlots];
  tile::PipelineBarriers<kWorkSlots> barriers;
};

using WorkCursor = tile::Cursor<kWorkSlots>;

TILEWISE_INLINE void announce(WorkQueue& queue, WorkCursor& cursor, const Work& work) {
  cursor.wait_until_empty();
  if (ptx::elect_one()) {
    queue.slots[cursor.stage()] = work;
    cursor.filled().arrive();
  }
  cursor.advance();
}

// Calls handle(item) for this block's items. `claimed` counts those taken after each block's
// first; without it they are dealt out in turn.
template <class Handler>
TILEWISE_INLINE void for_each_claimed(core::u32 items, core::u32* claimed, const Handler& handle) {
  for (core::u32 item = blockIdx.x; item < items; item += gridDim.x) {
    handle(item);
    if (claimed != nullptr) {
      item = __shfl_sync(ptx::kAllLanes, ptx::lane() == 0 ? atomicAdd(claimed, 1U) : 0, 0);
    }
  }
}

template <class Handler>
TILEWISE_INLINE void for_each_announced(WorkQueue& queue, const Handler& handle) {
  for (WorkCursor cursor(queue.barriers);; cursor.release()) {
    cursor.wait_until_filled();
    const Work& work = queue.slots[cursor.stage()];
    if (ptx::any_lane(work.is_stop())) {
      return;
    }
    handle(work);
    __syncwarp();
  }
}

TILEWISE_INLINE core::TileWalk uniform_walk(const Work& work) {
  return {{ptx::uniform(work.walk.tiles.begin), ptx::uniform(work.walk.tiles.end)},
          {ptx::uniform(work.walk.full.begin), ptx::uniform(work.walk.full.end)}};
}

// `warp` counts among the consumers.
TILEWISE_INLINE tile::ThreadRows thread_rows(const Work& work, int warp, core::u32 pack = 1) {
  return tile::ThreadRows::of(work.batch, work.sequence, work.head,
                              work.first_row + warp * tile::kWarpRows, work.rows, pack);
}

// The producers hand most of their registers to the consumers. A lone consumer has enough.
template <int kConsumers, int kProducerRegisters, class Producer, class Consumer>
TILEWISE_INLINE void specialise_warps(const Producer& produce, const Consumer& consume) {
  const int warp = ptx::warp();
  if (warp < 4) {
    if constexpr (kConsumers > 1) {
      ptx::lower_register_limit<kProducerRegisters>();
    }
    produce(warp);
  } else {
    if constexpr (kConsumers > 1) {
      constexpr int kAtLaunch = 512 / (kConsumers + 1) / 8 * 8;
      ptx::raise_register_limit<kAtLaunch +
                                (kAtLaunch - kProducerRegisters) / kConsumers / 8 * 8>();
    }
    consume(warp - 4);
  }
}

}  // namespace tilewise::kernels::sm90
