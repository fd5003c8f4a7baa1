// Everything in kernel/ is built once for each instruction set, into the namespace TILEWISE_ISA.
// It calls no inline function of the standard library, whose copy the linker could hand to others.
#pragma once

#include <cstddef>
#include <type_traits>
#include <utility>

#include "core/base.hpp"

// For loops over registers, whose counts are constants. Instrumented, they take minutes to compile.
#ifdef __SANITIZE_ADDRESS__
#define TILEWISE_UNROLL
#else
#define TILEWISE_UNROLL _Pragma("GCC unroll 32")
#endif
#define TILEWISE_INLINE_LAMBDA __attribute__((always_inline))

namespace tilewise::cpu::TILEWISE_ISA {

using core::ceil_div;
using core::clamped;
using core::greater;
using core::i64;
using core::lesser;
using core::Range;
using core::round_up;
using core::u16;
using core::u32;
using core::u64;
using core::u8;

inline constexpr int kRegisters = TILEWISE_VECTOR_REGISTERS;

template <class T>
inline constexpr int kLanes = TILEWISE_VECTOR_BYTES / static_cast<int>(sizeof(T));

template <class T, int Lanes>
struct VectorOf {
  using Type [[gnu::vector_size(sizeof(T) * Lanes)]] = T;
};

template <class T, int Lanes = kLanes<T>>
using Vector = typename VectorOf<T, Lanes>::Type;

template <class V>
inline constexpr int kLanesOf = sizeof(V) / sizeof(std::declval<V>()[0]);

template <class To, class From>
TILEWISE_INLINE To bit_cast(const From& from) {
  return __builtin_bit_cast(To, from);
}

// From any address, whatever its alignment.
template <class V>
TILEWISE_INLINE V load_as(const void* from) {
  V value;
  __builtin_memcpy(&value, from, sizeof(value));
  return value;
}

template <class T>
TILEWISE_INLINE Vector<T> load(const T* from) {
  return load_as<Vector<T>>(from);
}

// GCC would load a vector again as the operand of each instruction that uses it.
template <class V>
TILEWISE_INLINE V in_register(V vector) {
#if TILEWISE_VECTOR_BYTES > 16
  asm("" : "+v"(vector));
#endif
  return vector;
}

template <class V>
TILEWISE_INLINE void store(void* to, const V& value) {
  __builtin_memcpy(to, &value, sizeof(value));
}

template <class T>
TILEWISE_INLINE Vector<T> splat(T value) {
  return value -
         Vector<T>{};  // unlike adding zero, this changes no value, so it compiles to nothing
}

template <class T>
TILEWISE_INLINE Vector<T> lane_numbers() {
  Vector<T> numbers{};
  TILEWISE_UNROLL
  for (int lane = 0; lane < kLanes<T>; ++lane) {
    numbers[lane] = static_cast<T>(lane);
  }
  return numbers;
}

template <class T>
TILEWISE_INLINE void fill_zero(T* to, i64 count) {
  __builtin_memset(to, 0, count * sizeof(T));
}

template <class V, int Count>
TILEWISE_INLINE void clear(V (&registers)[Count]) {
  TILEWISE_UNROLL
  for (V& vector : registers) {
    vector = V{};
  }
}

// Lane i of the result is lane Pick::lane(i, lanes) of a followed by b.
template <class Pick, class V, int... Lane>
TILEWISE_INLINE V shuffle(V a, V b, std::integer_sequence<int, Lane...> /*lanes*/) {
  return __builtin_shufflevector(a, b, Pick::lane(Lane, kLanesOf<V>)...);
}

template <class Pick, class V>
TILEWISE_INLINE V shuffle(V a, V b) {
  return shuffle<Pick>(a, b, std::make_integer_sequence<int, kLanesOf<V>>{});
}

template <int Half>
struct Zip {
  static constexpr int lane(int i, int lanes) { return Half * lanes / 2 + i / 2 + i % 2 * lanes; }
};

template <int Parity>
struct Unzip {
  static constexpr int lane(int i, int /*lanes*/) { return 2 * i + Parity; }
};

// One half of each group of 2 * Size lanes.
template <int Size, int Half>
struct Halve {
  static constexpr int lane(int i, int /*lanes*/) {
    return (i / Size * 2 + Half) * Size + i % Size;
  }
};

template <int Distance>
struct Exchange {
  static constexpr int lane(int i, int /*lanes*/) { return i ^ Distance; }
};

// Transposes as many vectors as one has lanes.
template <class V>
TILEWISE_INLINE void transpose(V* square) {
  constexpr int kCount = kLanesOf<V>;
  TILEWISE_UNROLL
  for (int round = 0; round < __builtin_ctz(kCount); ++round) {
    V zipped[kCount];
    TILEWISE_UNROLL
    for (int i = 0; i < kCount / 2; ++i) {
      zipped[2 * i] = shuffle<Zip<0>>(square[i], square[i + kCount / 2]);
      zipped[2 * i + 1] = shuffle<Zip<1>>(square[i], square[i + kCount / 2]);
    }
    TILEWISE_UNROLL
    for (int i = 0; i < kCount; ++i) {
      square[i] = zipped[i];
    }
  }
}

// Of as many vectors as one has lanes: lane i of the result is the sum of vector i.
template <class V, int Count = kLanesOf<V>>
TILEWISE_INLINE V sum_each(const V* vectors) {
  if constexpr (Count == 1) {
    return *vectors;
  } else {
    const V low = sum_each<V, Count / 2>(vectors);
    const V high = sum_each<V, Count / 2>(vectors + Count / 2);
    constexpr int kSize = kLanesOf<V> / Count;
    return shuffle<Halve<kSize, 0>>(low, high) + shuffle<Halve<kSize, 1>>(low, high);
  }
}

// Writes to[c][r] = from[r][c]. Both extents are multiples of the lane count.
template <class T>
[[gnu::noinline]] void transpose(const T* from, i64 from_stride, int rows, int columns, T* to,
                                 i64 to_stride) {
  for (int row = 0; row < rows; row += kLanes<T>) {
    for (int column = 0; column < columns; column += kLanes<T>) {
      Vector<T> square[kLanes<T>];
      TILEWISE_UNROLL
      for (int i = 0; i < kLanes<T>; ++i) {
        square[i] = load(from + (row + i) * from_stride + column);
      }
      transpose(square);
      TILEWISE_UNROLL
      for (int i = 0; i < kLanes<T>; ++i) {
        store(to + (column + i) * to_stride + row, square[i]);
      }
    }
  }
}

}  // namespace tilewise::cpu::TILEWISE_ISA
