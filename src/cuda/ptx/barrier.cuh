// Barriers in shared memory, which count arrivals and the bytes of bulk copies.
#pragma once

#include "cuda/ptx/warp.cuh"

namespace tilewise::ptx {

TILEWISE_INLINE u32 shared_address(const void* pointer) {
  return static_cast<u32>(__cvta_generic_to_shared(pointer));
}

// Orders this thread's ordinary writes to shared memory before reads by TMA or wgmma.
TILEWISE_INLINE void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

struct Barrier {
  u64 state;

  TILEWISE_INLINE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                 "r"(arrivals)
                 : "memory");
  }

  TILEWISE_INLINE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // One arrival for a converged warp, with no branch.
  TILEWISE_INLINE void arrive_as_warp(bool condition = true) {
    asm volatile(
        "{.reg .pred p; elect.sync _|p, 0xffffffff; setp.ne.and.b32 p, %1, 0, p;\n"
        "@p mbarrier.arrive.shared::cta.b64 _, [%0];}" ::"r"(shared_address(this)),
        "r"(int{condition})
        : "memory");
  }

  TILEWISE_INLINE void arrive_expecting(int bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
        "r"(bytes)
        : "memory");
  }

  TILEWISE_INLINE void expect(int bytes) {
    asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                 "r"(bytes)
                 : "memory");
  }

  // Returns once the phase of this parity is complete.
  TILEWISE_INLINE void wait(u32 parity) {
    asm volatile(
        "{.reg .pred done;\n"
        "retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra retry;}" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

}  // namespace tilewise::ptx
