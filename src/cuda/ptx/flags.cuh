// Counters in global memory, through which a running kernel hands results to another.
#pragma once

#include "cuda/ptx/warp.cuh"

namespace tilewise::ptx {

// Orders ordinary accesses to global memory with those of bulk copies and additions.
TILEWISE_INLINE void fence_global_proxies() {
  if constexpr (kArchitecture >= 90) {
    asm volatile("fence.proxy.async.global;" ::: "memory");
  }
}

// For a whole warp. Whoever sees the new count also sees what the warp wrote, or waited for.
TILEWISE_INLINE void add_to_flag(u32* flag, u32 count) {
  fence_global_proxies();
  __syncwarp();
  if (lane() == 0) {
    asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(flag), "r"(count) : "memory");
  }
}

// For a whole warp, and a flag that only it writes. Whoever sees the count sees what it waited for.
TILEWISE_INLINE void set_flag(u32* flag, u32 count) {
  if (elect_one()) {
    asm volatile("st.release.gpu.global.u32 [%0], %1;" ::"l"(flag), "r"(count) : "memory");
  }
}

// For a whole warp, whose ordinary accesses then see what was written before that count.
TILEWISE_INLINE int read_flag(const u32* flag) {
  int seen;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(flag) : "memory");
  return __reduce_min_sync(kAllLanes, seen);
}

// For a whole warp. What was written before them is seen only after `acquire_flags`.
TILEWISE_INLINE void wait_for_flags(const u32* flags, int size, u32 count) {
  while (true) {
    u32 differences = 0;
#pragma unroll 4
    for (int index = lane(); index < size; index += kWarpThreads) {
      u32 seen;
      asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];"
                   : "=r"(seen)
                   : "l"(flags + index)
                   : "memory");
      differences |= seen ^ count;
    }
    if (!any_lane(differences != 0)) {
      return;
    }
    __nanosleep(256);
  }
}

TILEWISE_INLINE void acquire_flags() {
  asm volatile("fence.acq_rel.gpu;" ::: "memory");
  __syncwarp();
  fence_global_proxies();
}

}  // namespace tilewise::ptx
