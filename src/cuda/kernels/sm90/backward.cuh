// One pass of the Hopper backward kernel: a persistent block of one producer warpgroup and two
// consumer warpgroups. docs/hopper.md derives the schedule.
#pragma once

#include "cuda/kernels/sm90/backward_consumer.cuh"
#include "cuda/kernels/sm90/backward_pair.cuh"
#include "cuda/kernels/sm90/backward_producer.cuh"

namespace tilewise::kernels::sm90 {

template <BackwardConfig C, class Variant, class Shared, int kGroup>
TILEWISE_INLINE void consume(const BackwardParameters& parameters, Shared shared, int warp) {
  if constexpr (C.is_paired) {
    PairedConsumer<C, Variant, Shared, kGroup == 0>(parameters, shared, warp).run();
  } else {
    BackwardConsumer<C, Variant, Shared, C.dq_columns(kGroup)>(parameters, shared, warp).run();
  }
  if constexpr (C.staged_panels > 0) {
    ptx::wait_for_bulk_reads();
  }
}

TILEWISE_INLINE core::u32 last_rank_of_block(const BackwardParameters& parameters) {
  const core::u32 items = parameters.schedule.items();
  return blockIdx.x < parameters.relay.first_leaving_block
             ? items
             : Relay::last_rank_of_spare(__ldcg(parameters.claimed_items), items);
}

template <BackwardConfig C, class Variant>
TILEWISE_INLINE void backward(const BackwardParameters& parameters) {
  using Shared = BackwardShared<C, Variant::kBufferBytes>;
  extern __shared__ __align__(1024) core::u8 shared_memory[];
  const Shared shared(shared_memory);

  if (threadIdx.x == 0) {
    shared.books().init();
    if constexpr (C.adds_dq) {
      shared.books().last_rank = last_rank_of_block(parameters);
    }
    ptx::fence_async_proxy();
  }
  __syncthreads();
  if (!parameters.relay.is_on() && !parameters.follows_pass) {
    ptx::wait_for_previous_kernel();
  }
  if constexpr (C.adds_dq) {
    ptx::allow_next_kernel();
  }

  specialise_warps<C.kWarpgroups, C.granule == tile::kByTma ? 24 : 40>(
      [&](int warp) { BackwardProducer<C, Shared>(parameters, shared).run(warp); },
      [&](int warp) {
        constexpr bool kAreAlike = !C.is_paired && C.dq_columns(0) == C.dq_columns(1);
        if (kAreAlike || warp < 4) {
          consume<C, Variant, Shared, 0>(parameters, shared, warp);
        } else if constexpr (!kAreAlike) {
          consume<C, Variant, Shared, 1>(parameters, shared, warp);
        }
      });
}

}  // namespace tilewise::kernels::sm90
