// The part of DLPack's binary interface (major version 1) that the module reads.
#pragma once

#include <cstdint>

namespace tilewise::bindings::dlpack {

inline constexpr std::uint32_t kMajorVersion = 1;
inline constexpr const char* kCapsuleName = "dlpack_exchange_api";

enum class DeviceType : std::int32_t { Cpu = 1, Cuda = 2, PinnedCpu = 3 };

enum class TypeCode : std::uint8_t { Int = 0, Float = 2, BFloat = 4, Bool = 6, Float8E4M3 = 10 };

struct Tensor {
  void* data;
  DeviceType device_type = DeviceType::Cpu;
  std::int32_t device_index;
  std::int32_t rank;
  TypeCode type_code;
  std::uint8_t type_bits;
  std::uint16_t type_lanes;
  const std::int64_t* shape;
  const std::int64_t* strides;  // in elements; never null since version 1.2, which added the table
  std::uint64_t byte_offset;
};

// A framework's table of C functions. Each returns 0, or sets a Python exception.
struct ExchangeApi {
  std::uint32_t major_version;
  std::uint32_t minor_version;
  const ExchangeApi* older;
  void (*allocate)();
  void (*export_owned)();
  void (*import_owned)();
  int (*borrow)(void* object, Tensor* tensor);
  int (*current_stream)(DeviceType device_type, std::int32_t device_index, void** stream);
};

}  // namespace tilewise::bindings::dlpack
