// The Hopper forward kernel: a persistent block of one producer warpgroup and one to three
// consumer warpgroups. docs/architecture.md derives the schedule.
#pragma once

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
  }
  __syncthreads();
  if constexpr (C.output == OutputPath::Splits) {
    ptx::allow_next_kernel();
  }

  // The producers hand most of their registers to the consumers. A lone consumer has enough.
  constexpr bool kGathers = C.q_granule != kByTma || C.kv_granule != kByTma;
  constexpr int kProducerRegisters = C.warpgroups == 3 ? 32 : kGathers ? 40 : 24;
  constexpr int kConsumerRegisters = C.warpgroups == 3 ? 160 : kGathers ? 232 : 240;
  const int warp = ptx::warp();
  if (warp < 4) {
    if constexpr (C.warpgroups > 1) {
      ptx::lower_register_limit<kProducerRegisters>();
    }
    ForwardProducer<C, Shared>(parameters, shared).run(warp);
  } else {
    if constexpr (C.warpgroups > 1) {
      ptx::raise_register_limit<kConsumerRegisters>();
    }
    ForwardConsumer<C, Variant, Shared>(parameters, shared, warp - 4).run();
  }
}

}  // namespace tilewise::kernels::sm90
