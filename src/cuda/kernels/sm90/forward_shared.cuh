// The forward kernel's shared memory, through which its producers and consumers meet.
#pragma once

#include "cuda/kernels/parameters.hpp"
#include "cuda/kernels/sm90/forward_config.hpp"
#include "cuda/kernels/sm90/work_queue.cuh"
#include "cuda/tile/tiles.cuh"

namespace tilewise::kernels::sm90 {

template <ForwardConfig C, int kOperandBytes>
struct ForwardShared {
  tile::SharedTile<C.type, tile::kWarpgroupRows, C.head_dim> q[C.warpgroups];
  tile::SharedTile<C.type, C.tile_columns, C.head_dim> k[C.stages];
  tile::SharedTile<C.type, C.tile_columns, C.value_dim> v[C.stages];
  // Each warp's scratch for its output, then its buffer for the variant's operands.
  alignas(128) core::u8 per_warp[C.consumer_warps()][C.scratch_bytes() + kOperandBytes];
  WorkQueue work;

  // Each warpgroup's Q has its own barriers, so the next Q can arrive as soon as it is done.
  tile::PipelineBarriers<1> q_barriers[C.warpgroups];
  tile::PipelineBarriers<C.stages> k_barriers;
  tile::PipelineBarriers<C.stages> v_barriers;

  TILEWISE_INLINE void init() {
#pragma unroll
    for (auto& barriers : q_barriers) {
      barriers.init(4);
    }
    k_barriers.init(C.consumer_warps());
    v_barriers.init(C.consumer_warps());
    // The warps that load Q and V read it too.
    work.barriers.init(C.consumer_warps() + C.query_loaders() + 1);
  }
};

}  // namespace tilewise::kernels::sm90
