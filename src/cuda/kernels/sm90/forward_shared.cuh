// The forward kernel's shared memory, through which its producers and consumers meet.
#pragma once

#include "cuda/kernels/parameters.hpp"
#include "cuda/kernels/sm90/forward_config.hpp"
#include "cuda/kernels/sm90/work_queue.cuh"
#include "cuda/tile/warpgroup_products.cuh"

namespace tilewise::kernels::sm90 {

template <ForwardConfig C, bool kIsFloat8 = C.is_float8()>
struct TransposedValues {};

// Tensor cores take FP8 only with the keys contiguous.
template <ForwardConfig C>
struct TransposedValues<C, true> {
  tile::SharedTile<C.type, C.value_dim, C.tile_columns> transposed[C.kTransposedStages];
};

template <ForwardConfig C, int kOperandBytes>
struct ForwardShared : TransposedValues<C> {
  tile::SharedTile<C.type, tile::kWarpgroupRows, C.head_dim> q[C.warpgroups];
  tile::SharedTile<C.type, C.tile_columns, C.head_dim> k[C.stages];
  tile::SharedTile<C.type, C.tile_columns, C.value_dim> v[C.stages];
  // Each warp's scratch for its output, then each one's buffer for the variant's operands.
  alignas(1024) core::u8 buffers[C.consumer_warps() * (C.scratch_bytes() + kOperandBytes)];
  WorkQueue work;

  // Each warpgroup's Q has its own barriers, so the next Q can arrive as soon as it is done.
  tile::PipelineBarriers<1> q_barriers[C.warpgroups];
  tile::PipelineBarriers<C.stages> k_barriers;
  tile::PipelineBarriers<C.stages> v_barriers;
  tile::PipelineBarriers<C.kTransposedStages> transposed_barriers;

  TILEWISE_INLINE core::u8* scratch(int warp) { return buffers + warp * C.scratch_bytes(); }
  TILEWISE_INLINE core::u8* operands(int warp) {
    return scratch(C.consumer_warps()) + warp * kOperandBytes;
  }

  TILEWISE_INLINE void init() {
#pragma unroll
    for (auto& barriers : q_barriers) {
      barriers.init(4);
    }
    k_barriers.init(C.consumer_warps());
    v_barriers.init(C.is_float8() ? C.transposers() : C.consumer_warps());
    if constexpr (C.is_float8()) {
      transposed_barriers.init(C.consumer_warps(), C.transposers());
    }
    // The warps that load Q and V, and transpose it, read it too.
    work.barriers.init(C.consumer_warps() + C.query_loaders() + (C.is_float8() ? 2 : 1));
  }
};

// Warpgroups take turns, so that one's softmax falls under another's products.
template <ForwardConfig C>
TILEWISE_INLINE void await_turn(int group) {
  if constexpr (C.takes_turns) {
    ptx::named_barrier_sync(1 + group, 2 * ptx::kWarpgroupThreads);
  }
}

template <ForwardConfig C>
TILEWISE_INLINE void pass_turn(int group) {
  if constexpr (C.takes_turns) {
    const int next = group == C.warpgroups - 1 ? 0 : group + 1;
    ptx::named_barrier_arrive(1 + next, 2 * ptx::kWarpgroupThreads);
  }
}

}  // namespace tilewise::kernels::sm90
