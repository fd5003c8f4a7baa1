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

template <BackwardConfig C>
TILEWISE_INLINE void prefetch_maps(const BackwardParameters& parameters) {
  const auto prefetch_if = [](bool is_used, const TensorMap& map) {
    if (is_used) {
      ptx::prefetch_tensor_map(&map);
    }
  };
  constexpr bool kLoads = C.granule == tile::kByTma;
  prefetch_if(kLoads, parameters.row_map);
  prefetch_if(kLoads, parameters.column_map);
  prefetch_if(kLoads, parameters.row_value_map);
  prefetch_if(kLoads, parameters.column_value_map);
  prefetch_if(C.stores_rows_with_tma() && C.writes_rows, parameters.row_gradient_map);
  prefetch_if(C.stores_rows_with_tma() && C.writes_dv, parameters.dv_map);
  prefetch_if(C.finishes_dq(), parameters.dq_map);
}

// Each warpgroup gets the registers that its job takes.
template <BackwardConfig C, class Variant, class Shared>
TILEWISE_INLINE void specialise_twins(const BackwardParameters& parameters, Shared shared) {
  constexpr int kForGradients = 216;
  constexpr int kForDq = 64;
  constexpr int kForWeights = 512 - C.producer_registers() - kForGradients - kForDq;
  const int warp = ptx::warp();
  if (warp < 4) {
    ptx::lower_register_limit<C.producer_registers()>();
    BackwardProducer<C, Shared>(parameters, shared).run(warp);
  } else if (warp < 8) {
    ptx::raise_register_limit<kForWeights>();
    consume<C, Variant, Shared, 0>(parameters, shared, warp - 4);
  } else if (warp < 12) {
    ptx::raise_register_limit<kForGradients>();
    consume<C, Variant, Shared, 1>(parameters, shared, warp - 4);
  } else {
    ptx::lower_register_limit<kForDq>();
    TwinAdder<C, Shared>(parameters, shared, warp).run();
  }
  ptx::end_with_twin();
}

template <BackwardConfig C, class Variant>
TILEWISE_INLINE void backward(const BackwardParameters& parameters) {
  using Shared = BackwardShared<C, Variant::kBufferBytes>;
  extern __shared__ __align__(1024) core::u8 shared_memory[];
  const Shared shared(shared_memory);

  if (threadIdx.x == 0) {
    shared.books().init();
    if constexpr (C.has_writer()) {
      shared.books().last_rank = last_rank_of_block(parameters);
    }
    ptx::fence_async_proxy();
  } else if (threadIdx.x == ptx::kWarpThreads) {
    prefetch_maps<C>(parameters);
  }
  if constexpr (C.has_twins()) {
    ptx::start_with_twin();
  }
  __syncthreads();
  // In a key-major pass, only the warp that streams the queries needs them prepared.
  if (!C.key_major && !parameters.follows_pass) {
    ptx::wait_for_previous_kernel();
  }
  if constexpr (C.adds_dq) {
    ptx::allow_next_kernel();
  }

  if constexpr (C.has_twins()) {
    specialise_twins<C, Variant>(parameters, shared);
  } else {
    specialise_warps<C.kWarpgroups, C.producer_registers()>(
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
}

}  // namespace tilewise::kernels::sm90
