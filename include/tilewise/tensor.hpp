#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>

namespace tilewise {

enum class DType : std::uint8_t {
  Float16,
  BFloat16,
  Float32,
  Float64,
  Int32,
  Int64,
  Bool,
  Float8E4M3,  ///< Finite up to 448, with NaN
};

enum class DeviceKind : std::uint8_t { Cpu, Cuda };

struct Device {
  DeviceKind kind = DeviceKind::Cpu;
  int index = 0;

  friend bool operator==(const Device&, const Device&) = default;
};

/// A view of memory that the caller owns. Strides count elements; they may be zero or negative.
struct TensorView {
  static constexpr int kMaxRank = 4;

  void* data = nullptr;
  DType dtype = DType::Float32;
  Device device = {};
  int rank = 0;
  std::array<std::int64_t, kMaxRank> shape = {};
  std::array<std::int64_t, kMaxRank> strides = {};

  /// A row-major view. The library writes only through views that it documents as outputs.
  static TensorView contiguous(const void* data, DType dtype,
                               std::initializer_list<std::int64_t> shape, Device device = {});
};

}  // namespace tilewise
