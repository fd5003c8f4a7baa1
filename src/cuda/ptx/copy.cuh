// Copies between global memory, shared memory and registers.
#pragma once

#include "cuda/ptx/barrier.cuh"

namespace tilewise::ptx {

TILEWISE_INLINE void prefetch_tensor_map(const void* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

TILEWISE_INLINE void tensor_load(u32 destination, const void* map, const int (&at)[4],
                                 Barrier& arrival) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(destination),
      "l"(map), "r"(shared_address(&arrival)), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3])
      : "memory");
}

TILEWISE_INLINE void tensor_prefetch(const void* map, const int (&at)[4]) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(map),
               "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3])
               : "memory");
}

TILEWISE_INLINE void bulk_load(u32 destination, const void* source, int bytes, Barrier& arrival) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(destination),
      "l"(source), "r"(bytes), "r"(shared_address(&arrival))
      : "memory");
}

TILEWISE_INLINE void bulk_add(float* destination, u32 source, int bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(
                   destination),
               "r"(source), "r"(bytes)
               : "memory");
}

TILEWISE_INLINE void bulk_store(float* destination, u32 source, int bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(destination),
               "r"(source), "r"(bytes)
               : "memory");
}

TILEWISE_INLINE void tensor_store(const void* map, const int (&at)[4], u32 source) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5}], [%1];" ::"l"(
          map),
      "r"(source), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3])
      : "memory");
}

TILEWISE_INLINE void commit_bulk_group() {
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// For this thread's committed stores and additions: until their sources are read, and until they
// are done.
TILEWISE_INLINE void wait_for_bulk_reads() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}
TILEWISE_INLINE void wait_for_bulk_writes() {
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}

TILEWISE_INLINE void add_to_global(float* address, float value) {
  asm volatile("red.global.add.f32 [%0], %1;" ::"l"(address), "f"(value));
}

TILEWISE_INLINE void add_to_global(double* address, double value) {
  asm volatile("red.global.add.f64 [%0], %1;" ::"l"(address), "d"(value));
}

TILEWISE_INLINE void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Its 128 bytes are undefined from then on.
TILEWISE_INLINE void discard_line(const void* address) {
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(address) : "memory");
}

TILEWISE_INLINE void add_four_to_global(float* address, const float* four) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(address), "f"(four[0]),
               "f"(four[1]), "f"(four[2]), "f"(four[3]));
}

// Copies kBytes, or writes zeros and reads nothing.
template <int kBytes>
TILEWISE_INLINE void copy_async_or_clear(u32 destination, const void* source, bool copies) {
  if constexpr (kBytes == 16) {
    asm volatile(
        "{.reg .pred p; setp.eq.b32 p, %0, 0;\n"
        "cp.async.cg.shared.global.L2::128B [%1], [%2], 16, p;}" ::"r"(int{copies}),
        "r"(destination), "l"(source)
        : "memory");
  } else {
    asm volatile(
        "{.reg .pred p; setp.eq.b32 p, %0, 0;\n"
        "cp.async.ca.shared.global.L2::128B [%1], [%2], %3, p;}" ::"r"(int{copies}),
        "r"(destination), "l"(source), "n"(kBytes)
        : "memory");
  }
}

TILEWISE_INLINE void copy_async_if(bool condition, u32 destination, const void* source) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %0, 0; @p cp.async.cg.shared.global.L2::128B [%1], [%2], "
      "16;}" ::"r"(int{condition}),
      "r"(destination), "l"(source)
      : "memory");
}

TILEWISE_INLINE void wait_for_async_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

TILEWISE_INLINE void commit_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kStillRunning>
TILEWISE_INLINE void wait_for_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kStillRunning) : "memory");
}

TILEWISE_INLINE u32 load_shared(u32 address) {
  u32 word;
  asm volatile("ld.shared.u32 %0, [%1];" : "=r"(word) : "r"(address) : "memory");
  return word;
}

// Hides an address's known bits. The compiler would otherwise turn constant offsets from it into
// ORs, which loads and stores cannot take as immediates.
TILEWISE_INLINE u32 opaque(u32 address) {
  asm("" : "+r"(address));
  return address;
}

template <class T>
TILEWISE_INLINE T* opaque(T* address) {
  asm("" : "+l"(address));
  return address;
}

TILEWISE_INLINE void store_shared(u32 address, u32 word) {
  asm volatile("st.shared.u32 [%0], %1;" ::"r"(address), "r"(word) : "memory");
}

TILEWISE_INLINE void load_shared(u32 (&four)[4], u32 address) {
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(four[0]), "=r"(four[1]), "=r"(four[2]), "=r"(four[3])
               : "r"(address)
               : "memory");
}

TILEWISE_INLINE void load_shared(u32 (&two)[2], u32 address) {
  asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];"
               : "=r"(two[0]), "=r"(two[1])
               : "r"(address)
               : "memory");
}

// Predicated by hand: hundreds of branches round single stores take ptxas many seconds.
TILEWISE_INLINE void store_global_if(bool condition, u16* address, u16 value) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.u16 [%1], %2;}" ::"r"(int{condition}),
      "l"(address), "h"(value));
}

TILEWISE_INLINE void store_global_if(bool condition, void* address, const u32 (&two)[2]) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v2.u32 [%1], {%2, %3};}" ::"r"(
                   int{condition}),
               "l"(address), "r"(two[0]), "r"(two[1]));
}

TILEWISE_INLINE void store_global_if(bool condition, void* address, const u32 (&four)[4]) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v4.u32 [%1], {%2, %3, %4, %5};}" ::"r"(
          int{condition}),
      "l"(address), "r"(four[0]), "r"(four[1]), "r"(four[2]), "r"(four[3]));
}

TILEWISE_INLINE void store_global_if(bool condition, float* address, float value) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.f32 [%1], %2;}" ::"r"(int{condition}),
      "l"(address), "f"(value));
}

// Four 8 x 8 matrices of 16-bit elements; lane i gives the address of row i % 8 of matrix i / 8.
TILEWISE_INLINE void load_matrices(u32* four, u32 row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(four[0]), "=r"(four[1]), "=r"(four[2]), "=r"(four[3])
               : "r"(row_address)
               : "memory");
}

TILEWISE_INLINE void load_matrices_transposed(u32* four, u32 row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(four[0]), "=r"(four[1]), "=r"(four[2]), "=r"(four[3])
               : "r"(row_address)
               : "memory");
}

TILEWISE_INLINE void store_matrices(u32 row_address, const u32 (&four)[4]) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address),
      "r"(four[0]), "r"(four[1]), "r"(four[2]), "r"(four[3])
      : "memory");
}

TILEWISE_INLINE void store_matrices(u32 row_address, const u32 (&two)[2]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x2.shared.b16 [%0], {%1, %2};" ::"r"(row_address),
               "r"(two[0]), "r"(two[1])
               : "memory");
}

}  // namespace tilewise::ptx
