// Hopper's warpgroup matrix product: 64 x N, over 32 bytes of each operand. Sums are FP32
// registers, but those of FP8 keep only about 14 bits.
#pragma once

#include "cuda/ptx/arithmetic.cuh"

namespace tilewise::ptx {

// Orders earlier register writes before the products that follow.
TILEWISE_INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

TILEWISE_INLINE void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kStillRunning>
TILEWISE_INLINE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillRunning) : "memory");
}

// Keeps the compiler from moving uses of a register across a fence or a wait.
TILEWISE_INLINE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
TILEWISE_INLINE void pin(u32& value) { asm volatile("" : "+r"(value)::"memory"); }

// Before CUDA 13.2, ptxas may reuse a left operand's registers inside a loop whose next turn needs
// them, unless they are read after it. This store never happens, which ptxas cannot know.
TILEWISE_INLINE void keep_operand(const u32* four) {
  asm volatile(
      "{.reg .pred never; .reg .u32 bytes;\n"
      "mov.u32 bytes, %%dynamic_smem_size; setp.eq.u32 never, bytes, 0;\n"
      "@never st.volatile.shared.v4.b32 [bytes], {%0, %1, %2, %3};}" ::"r"(four[0]),
      "r"(four[1]), "r"(four[2]), "r"(four[3]));
}

// The half of a matrix descriptor that varies. The other half always says: 128-byte swizzle, and
// 1,024 bytes from one group of eight rows to the next.
struct Descriptor {
  u32 low;

  TILEWISE_INLINE static Descriptor of(u32 address, u32 panel_bytes) {
    // In a cluster, an address's upper bits name the block.
    return {((kHasTwins ? address % (1 << 18) : address) >> 4) + (panel_bytes >> 4 << 16)};
  }
  [[nodiscard]] TILEWISE_INLINE Descriptor plus(u32 bytes) const { return {low + (bytes >> 4)}; }
};

// A transposed operand has its M or N dimension, not K, contiguous in shared memory. FP8 has
// no such form.
template <int N>
struct Wgmma;

// Inline assembly cannot take an array, so each width spells out its registers.
// clang-format off
#define TILEWISE_NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define TILEWISE_NAMES_32 TILEWISE_NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define TILEWISE_NAMES_48 TILEWISE_NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define TILEWISE_NAMES_64 TILEWISE_NAMES_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define TILEWISE_NAMES_80 TILEWISE_NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define TILEWISE_NAMES_96 TILEWISE_NAMES_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define TILEWISE_NAMES_112 TILEWISE_NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define TILEWISE_NAMES_128 TILEWISE_NAMES_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define TILEWISE_NAMES_144 TILEWISE_NAMES_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define TILEWISE_NAMES_160 TILEWISE_NAMES_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define TILEWISE_NAMES_176 TILEWISE_NAMES_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define TILEWISE_NAMES_192 TILEWISE_NAMES_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define TILEWISE_NAMES_208 TILEWISE_NAMES_192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define TILEWISE_NAMES_224 TILEWISE_NAMES_208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define TILEWISE_NAMES_240 TILEWISE_NAMES_224 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define TILEWISE_NAMES_256 TILEWISE_NAMES_240 ", %120, %121, %122, %123, %124, %125, %126, %127"

#define TILEWISE_EIGHT(i) "+f"(d[(i)]), "+f"(d[(i) + 1]), "+f"(d[(i) + 2]), "+f"(d[(i) + 3]), \
                          "+f"(d[(i) + 4]), "+f"(d[(i) + 5]), "+f"(d[(i) + 6]), "+f"(d[(i) + 7])
#define TILEWISE_SUMS_16 TILEWISE_EIGHT(0)
#define TILEWISE_SUMS_32 TILEWISE_SUMS_16, TILEWISE_EIGHT(8)
#define TILEWISE_SUMS_48 TILEWISE_SUMS_32, TILEWISE_EIGHT(16)
#define TILEWISE_SUMS_64 TILEWISE_SUMS_48, TILEWISE_EIGHT(24)
#define TILEWISE_SUMS_80 TILEWISE_SUMS_64, TILEWISE_EIGHT(32)
#define TILEWISE_SUMS_96 TILEWISE_SUMS_80, TILEWISE_EIGHT(40)
#define TILEWISE_SUMS_112 TILEWISE_SUMS_96, TILEWISE_EIGHT(48)
#define TILEWISE_SUMS_128 TILEWISE_SUMS_112, TILEWISE_EIGHT(56)
#define TILEWISE_SUMS_144 TILEWISE_SUMS_128, TILEWISE_EIGHT(64)
#define TILEWISE_SUMS_160 TILEWISE_SUMS_144, TILEWISE_EIGHT(72)
#define TILEWISE_SUMS_176 TILEWISE_SUMS_160, TILEWISE_EIGHT(80)
#define TILEWISE_SUMS_192 TILEWISE_SUMS_176, TILEWISE_EIGHT(88)
#define TILEWISE_SUMS_208 TILEWISE_SUMS_192, TILEWISE_EIGHT(96)
#define TILEWISE_SUMS_224 TILEWISE_SUMS_208, TILEWISE_EIGHT(104)
#define TILEWISE_SUMS_240 TILEWISE_SUMS_224, TILEWISE_EIGHT(112)
#define TILEWISE_SUMS_256 TILEWISE_SUMS_240, TILEWISE_EIGHT(120)

#define TILEWISE_FROM_SHARED(N, FORM, A, B, ADD, TRANSPOSES)                                       \
  asm volatile("{.reg .pred add; .reg .b64 a, b; setp.ne.b32 add, " ADD ", 0;\n"                   \
               "mov.b64 a, {" A ", 0x40000040}; mov.b64 b, {" B ", 0x40000040};\n"                 \
               "wgmma.mma_async.sync.aligned.m64n" #N FORM                                         \
               " {" TILEWISE_NAMES_##N "}, a, b, add, 1, 1" TRANSPOSES ";}"                        \
               : TILEWISE_SUMS_##N                                                                 \
               : "r"(a.low), "r"(b.low), "r"(int{add}), "n"(int{kTransposeA}), "n"(int{kTransposeB}))

#define TILEWISE_FROM_REGISTERS(N, FORM, A, B, ADD, TRANSPOSES)                                    \
  asm volatile("{.reg .pred add; .reg .b64 b; setp.ne.b32 add, " ADD ", 0;\n"                      \
               "mov.b64 b, {" B ", 0x40000040};\n"                                                 \
               "wgmma.mma_async.sync.aligned.m64n" #N FORM                                         \
               " {" TILEWISE_NAMES_##N "}, {" A "}, b, add, 1, 1" TRANSPOSES ";}"                  \
               : TILEWISE_SUMS_##N                                                                 \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b.low), "r"(int{add}),            \
                 "n"(int{kTransposeB}))

#define TILEWISE_BY_TYPE(FROM, N, A, B, ADD, TRANSPOSES)                                           \
  if constexpr (kType == Element::Float8E4M3) {                                                    \
    FROM(N, "k32.f32.e4m3.e4m3", A, B, ADD, "");                                                   \
  } else if constexpr (kType == Element::Float16) {                                                \
    FROM(N, "k16.f32.f16.f16", A, B, ADD, TRANSPOSES);                                             \
  } else {                                                                                         \
    FROM(N, "k16.f32.bf16.bf16", A, B, ADD, TRANSPOSES);                                           \
  }

#define TILEWISE_WGMMA(N, I0, I1, I2, I3, I4, I5, I6)                                              \
  template <>                                                                                      \
  struct Wgmma<N> {                                                                                \
    template <Element kType, bool kTransposeA, bool kTransposeB>                                   \
    TILEWISE_INLINE static void issue(float* d, Descriptor a, Descriptor b, bool add) {            \
      TILEWISE_BY_TYPE(TILEWISE_FROM_SHARED, N, I0, I1, I2, ", " I3 ", " I4)                       \
    }                                                                                              \
    template <Element kType, bool kTransposeA, bool kTransposeB>                                   \
    TILEWISE_INLINE static void issue(float* d, const u32* a, Descriptor b, bool add) {            \
      static_assert(!kTransposeA);                                                                 \
      TILEWISE_BY_TYPE(TILEWISE_FROM_REGISTERS, N, I0 ", " I1 ", " I2 ", " I3, I4, I5, ", " I6)    \
    }                                                                                              \
  };

TILEWISE_WGMMA(16, "%8", "%9", "%10", "%11", "%12", "%13", "%14")
TILEWISE_WGMMA(32, "%16", "%17", "%18", "%19", "%20", "%21", "%22")
TILEWISE_WGMMA(48, "%24", "%25", "%26", "%27", "%28", "%29", "%30")
TILEWISE_WGMMA(64, "%32", "%33", "%34", "%35", "%36", "%37", "%38")
TILEWISE_WGMMA(80, "%40", "%41", "%42", "%43", "%44", "%45", "%46")
TILEWISE_WGMMA(96, "%48", "%49", "%50", "%51", "%52", "%53", "%54")
TILEWISE_WGMMA(112, "%56", "%57", "%58", "%59", "%60", "%61", "%62")
TILEWISE_WGMMA(128, "%64", "%65", "%66", "%67", "%68", "%69", "%70")
TILEWISE_WGMMA(144, "%72", "%73", "%74", "%75", "%76", "%77", "%78")
TILEWISE_WGMMA(160, "%80", "%81", "%82", "%83", "%84", "%85", "%86")
TILEWISE_WGMMA(176, "%88", "%89", "%90", "%91", "%92", "%93", "%94")
TILEWISE_WGMMA(192, "%96", "%97", "%98", "%99", "%100", "%101", "%102")
TILEWISE_WGMMA(208, "%104", "%105", "%106", "%107", "%108", "%109", "%110")
TILEWISE_WGMMA(224, "%112", "%113", "%114", "%115", "%116", "%117", "%118")
TILEWISE_WGMMA(240, "%120", "%121", "%122", "%123", "%124", "%125", "%126")
TILEWISE_WGMMA(256, "%128", "%129", "%130", "%131", "%132", "%133", "%134")
// clang-format on

}  // namespace tilewise::ptx
