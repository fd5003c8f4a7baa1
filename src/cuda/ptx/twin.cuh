// A cluster of two blocks, each of which can reach into its twin's shared memory.
#pragma once

#include "cuda/ptx/barrier.cuh"

namespace tilewise::ptx {

// 0 or 1.
TILEWISE_INLINE int twin_rank() { return static_cast<int>(blockIdx.x % 2); }

// The same place in the twin.
TILEWISE_INLINE u32 in_twin(const void* own) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(address)
      : "r"(shared_address(own)), "r"(twin_rank() ^ 1));
  return address;
}

// These two are for all threads of both blocks. Neither may be reached before its barriers are set
// up, or after it has ended.
TILEWISE_INLINE void start_with_twin() {
  asm volatile(
      "fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed; "
      "barrier.cluster.wait;" ::
          : "memory");
}

TILEWISE_INLINE void end_with_twin() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

TILEWISE_INLINE void arrive_in_twin(const Barrier& barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_twin(&barrier)) : "memory");
}

// The twin's barrier counts the bytes of these two.
TILEWISE_INLINE void store_in_twin(const u32& place, u32 word, const Barrier& arrival) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.u32 [%0], %1, [%2];" ::"r"(
                   in_twin(&place)),
               "r"(word), "r"(in_twin(&arrival))
               : "memory");
}

TILEWISE_INLINE void copy_to_twin(const void* place, const void* source, int bytes,
                                  const Barrier& arrival) {
  asm volatile(
      "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes"
      " [%0], [%1], %2, [%3];" ::"r"(in_twin(place)),
      "r"(shared_address(source)), "r"(bytes), "r"(in_twin(&arrival))
      : "memory");
}

}  // namespace tilewise::ptx
