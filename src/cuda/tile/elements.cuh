// Single elements of a tensor, and the arithmetic that a variant's hooks are given on the GPU.
#pragma once

#include "cuda/ptx/float8.cuh"

namespace tilewise::tile {

using core::Element;

template <int kBytes>
struct BitsOfSize;
template <>
struct BitsOfSize<1> {
  using Type = core::u8;
};
template <>
struct BitsOfSize<2> {
  using Type = core::u16;
};
template <>
struct BitsOfSize<4> {
  using Type = float;
};
template <>
struct BitsOfSize<8> {
  using Type = double;
};

template <Element kType>
using Stored = typename BitsOfSize<core::size_of(kType)>::Type;

template <Element kType>
TILEWISE_INLINE auto widen(Stored<kType> stored) {
  if constexpr (kType == Element::Float16) {
    return ptx::widen_float16(stored);
  } else if constexpr (kType == Element::BFloat16) {
    return __uint_as_float(core::u32{stored} << 16);
  } else if constexpr (kType == Element::Float8E4M3) {
    return ptx::widen_float16(
        static_cast<core::u16>(ptx::widen_float8_pair<Element::Float16>(stored)));
  } else if constexpr (kType == Element::Bool) {
    return stored != 0 ? 1.0F : 0.0F;
  } else {
    return stored;
  }
}

// One of two 16-bit elements; half 0 is the low one.
template <Element kType>
TILEWISE_INLINE float widen_half_of(core::u32 pair, int half) {
  if constexpr (kType == Element::BFloat16) {
    return __uint_as_float(half == 0 ? pair << 16 : pair & 0xffff0000U);
  } else {
    return widen<kType>(static_cast<core::u16>(pair >> (16 * half)));
  }
}

template <Element kType, class Scalar>
TILEWISE_INLINE Stored<kType> narrow(Scalar value) {
  if constexpr (core::size_of(kType) == 2) {
    return static_cast<core::u16>(ptx::pack<kType>(value, 0));
  } else if constexpr (kType == Element::Float8E4M3) {
    return ptx::round_to_float8(value);
  } else {
    return value;
  }
}

// A finite double stays finite: the type's lowest number is a common way to hide a key.
template <Element kType>
TILEWISE_INLINE float to_float(Stored<kType> stored) {
  if constexpr (kType == Element::Float64) {
    return __double2float_rz(stored);
  } else {
    return widen<kType>(stored);
  }
}

TILEWISE_INLINE void store_as_its_type(const core::Strided& tensor, core::i64 index, float value) {
  if (tensor.type == Element::Float64) {
    static_cast<double*>(tensor.data)[index] = value;
  } else if (tensor.type == Element::Float32) {
    static_cast<float*>(tensor.data)[index] = value;
  } else {
    static_cast<core::u16*>(tensor.data)[index] = tensor.type == Element::Float16
                                                      ? narrow<Element::Float16>(value)
                                                      : narrow<Element::BFloat16>(value);
  }
}

struct Math {
  using Scalar = float;
  using Real = float;

  TILEWISE_INLINE static float tanh(float x) {
    return ptx::kFullPrecision ? tanhf(x) : ptx::tanh_approx(x);
  }
  TILEWISE_INLINE static float abs(float x) { return fabsf(x); }
  TILEWISE_INLINE static float exp(float x) { return ptx::kFullPrecision ? expf(x) : __expf(x); }
  TILEWISE_INLINE static float log(float x) { return ptx::kFullPrecision ? logf(x) : __logf(x); }

  TILEWISE_INLINE static float load(const core::Strided& tensor, core::i64 index) {
    switch (tensor.type) {
      case Element::Float16:
        return load_as<Element::Float16>(tensor, index);
      case Element::BFloat16:
        return load_as<Element::BFloat16>(tensor, index);
      case Element::Float64:
        return load_as<Element::Float64>(tensor, index);
      default:
        return load_as<Element::Float32>(tensor, index);
    }
  }

 private:
  template <Element kType>
  TILEWISE_INLINE static float load_as(const core::Strided& tensor, core::i64 index) {
    return to_float<kType>(static_cast<const Stored<kType>*>(tensor.data)[index]);
  }
};

}  // namespace tilewise::tile
