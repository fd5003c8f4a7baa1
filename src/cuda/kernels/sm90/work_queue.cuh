// How a persistent block shares out its work: one warp claims items, and announces each to the
// rest.
#pragma once

#include "cuda/kernels/sm90/limits.hpp"
#include "cuda/kernels/work.cuh"
#include "cuda/tile/pipeline.cuh"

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

template <class Handler>
TILEWISE_INLINE void for_each_announced(WorkQueue& queue, const Handler& handle) {
  for (WorkCursor cursor(queue.barriers);;) {
    cursor.wait_until_filled();
    const Work& work = queue.slots[cursor.stage()];
    if (ptx::any_lane(work.is_stop())) {
      return;
    }
    handle(work);
    __syncwarp();
    cursor.release();
    __syncwarp();  // or ptxas may doubt that any warp is converged, and use no uniform registers
  }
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
