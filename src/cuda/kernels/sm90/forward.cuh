// The Hopper forward kernel: a persistent block of one producer warpgroup and one to three
// consumer warpgroups. docs/hopper.md derives the schedule.
#pragma once

#include "cuda/kernels/sm90/float8_consumer.cuh"
#include "cuda/kernels/sm90/forward_consumer.cuh"
#include "cuda/kernels/sm90/forward_producer.cuh"

namespace tilewise::kernels::sm90 {

template <ForwardConfig C, class Variant>
TILEWISE_INLINE void forward(const ForwardParameters& parameters) {
  using Shared = ForwardShared<C, Variant::kBufferBytes>;
  static_assert(sizeof(Shared) <= C.shared_bytes(Variant::kBufferBytes));
  extern __shared__ __align__(1024) core::u8 shared_memory[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory);

  if (threadIdx.x == 0) {
    shared.init();
    ptx::fence_async_proxy();
  } else if (threadIdx.x == ptx::kWarpThreads) {
    if constexpr (C.q_granule == tile::kByTma) {
      ptx::prefetch_tensor_map(&parameters.q_map);
    }
    if constexpr (C.kv_granule == tile::kByTma) {
      ptx::prefetch_tensor_map(&parameters.k_map);
      ptx::prefetch_tensor_map(&parameters.v_map);
    }
    if constexpr (C.staged_panels > 0) {
      ptx::prefetch_tensor_map(&parameters.out_map);
    }
  }
  __syncthreads();
  if constexpr (C.paged) {
    __builtin_assume(parameters.problem.batch.k_offsets.data == nullptr);
  }
  // The producers find their first item while the kernel before ends, if that takes no loads.
  if (!C.may_start_early() || ptx::warp() >= 4 || parameters.problem.batch.hides_lengths()) {
    if (!C.paged || !parameters.follows_decode) {
      ptx::wait_for_previous_kernel();
    }
    ptx::allow_next_kernel();
  }

  constexpr bool kGathers = C.q_granule != tile::kByTma || C.kv_granule != tile::kByTma;
  constexpr int kProducerRegisters = C.warpgroups == 3                      ? 32
                                     : kGathers || C.paged || C.is_float8() ? 40
                                                                            : 24;
  specialise_warps<C.warpgroups, kProducerRegisters>(
      [&](int warp) { ForwardProducer<C, Shared>(parameters, shared, warp).run(); },
      [&](int warp) {
        if constexpr (C.is_float8()) {
          Float8Consumer<C, Variant, Shared>(parameters, shared, warp).run();
        } else {
          ForwardConsumer<C, Variant, Shared>(parameters, shared, warp).run();
        }
      });
}

}  // namespace tilewise::kernels::sm90
