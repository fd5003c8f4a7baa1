// Everything in core/ is compiled for the host and by NVRTC, so it includes no standard header.
#pragma once

// Always inlined: the linker must never pick a copy that was built for a wider instruction set.
#ifdef __CUDACC_RTC__
#define TILEWISE_INLINE __forceinline__
#else
#define TILEWISE_INLINE inline __attribute__((always_inline))
#endif

namespace tilewise::core {

using i64 = long long;
using u64 = unsigned long long;
using u32 = unsigned int;
using u16 = unsigned short;
using u8 = unsigned char;

// A row index plus a window size then always fits an int.
inline constexpr int kMaxLength = (1 << 30) - 1;
inline constexpr int kMaxHeadDim = 512;
// Of queries and keys in paged calls, for latent attention.
inline constexpr int kMaxPagedHeadDim = 576;

template <class T>
TILEWISE_INLINE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
TILEWISE_INLINE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

template <class T>
TILEWISE_INLINE constexpr T clamped(T value, T low, T high) {
  return lesser(greater(value, low), high);
}

template <class T>
TILEWISE_INLINE constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
TILEWISE_INLINE constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

// Host arrays may start at any byte; a GPU's never do.
template <class T>
TILEWISE_INLINE T load_unaligned(const void* address) {
#ifdef __CUDACC_RTC__
  return *static_cast<const T*>(address);
#else
  T value;
  __builtin_memcpy(&value, address, sizeof(T));
  return value;
#endif
}

// Half-open; empty when end <= begin.
struct Range {
  int begin = 0;
  int end = 0;

  [[nodiscard]] TILEWISE_INLINE constexpr bool contains(int index) const {
    return begin <= index && index < end;
  }
  [[nodiscard]] TILEWISE_INLINE constexpr int size() const { return greater(end - begin, 0); }
};

}  // namespace tilewise::core
