// The part of cuda.h that we use, so that building needs no toolkit. A test compares the two.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace tilewise::cuda::api {

using Result = int;
using Device = int;
using DeviceAddress = std::uint64_t;
using Context = void*;
using Module = void*;
using Function = void*;
using Stream = void*;
using Event = void*;

inline constexpr Result kSuccess = 0;
inline constexpr Result kNoDevice = 100;
inline constexpr Result kNotReady = 600;

inline constexpr unsigned kEventWithoutTiming = 2;

enum class DeviceAttribute : unsigned {
  Multiprocessors = 16,
  L2Bytes = 38,
  CapabilityMajor = 75,
  CapabilityMinor = 76,
  SharedBytesPerBlockOptIn = 97,
};
enum class FunctionAttribute : unsigned { MaxDynamicSharedBytes = 8 };
enum class CaptureMode : unsigned { Global = 0, Relaxed = 2 };
enum class CaptureStatus : unsigned { None = 0, Active = 1 };
enum class MemoryType : unsigned { Host = 1, Device = 2 };
enum class LaunchAttributeId : unsigned { Ignore = 0, OverlapsPrevious = 6 };

enum class TensorElement : unsigned { U8 = 0, U16 = 1, U32 = 2, U64 = 4 };
enum class TensorInterleave : unsigned { None = 0 };
enum class TensorSwizzle : unsigned { Bytes128 = 3 };
enum class TensorL2Promotion : unsigned { Bytes128 = 2 };
enum class TensorFill : unsigned { Zero = 0 };

struct LaunchAttribute {
  LaunchAttributeId id = LaunchAttributeId::Ignore;
  alignas(8) std::array<unsigned, 16> value = {};
};

struct LaunchConfig {
  std::array<unsigned, 3> grid;
  std::array<unsigned, 3> block;
  unsigned shared_bytes;
  Stream stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

struct Copy2D {
  struct Side {
    std::size_t first_byte = 0;
    std::size_t first_row = 0;
    MemoryType type = MemoryType::Host;
    void* host = nullptr;
    DeviceAddress device = 0;
    void* array = nullptr;
    std::size_t pitch = 0;
  };

  Side from;
  Side to;
  std::size_t row_bytes = 0;
  std::size_t rows = 0;
};

// X(name, parameters...); each returns a Result.
#define TILEWISE_DRIVER_FUNCTIONS(X)                                                         \
  X(cuDriverGetVersion, int*)                                                                \
  X(cuGetErrorName, Result, const char**)                                                    \
  X(cuGetErrorString, Result, const char**)                                                  \
  X(cuInit, unsigned flags)                                                                  \
  X(cuDeviceGetCount, int*)                                                                  \
  X(cuDeviceGet, Device*, int index)                                                         \
  X(cuDeviceGetName, char*, int capacity, Device)                                            \
  X(cuDeviceGetAttribute, int*, DeviceAttribute, Device)                                     \
  X(cuDevicePrimaryCtxRetain, Context*, Device)                                              \
  X(cuCtxGetCurrent, Context*)                                                               \
  X(cuCtxPushCurrent_v2, Context)                                                            \
  X(cuCtxPopCurrent_v2, Context*)                                                            \
  X(cuThreadExchangeStreamCaptureMode, CaptureMode*)                                         \
  X(cuModuleLoadData, Module*, const void* image)                                            \
  X(cuModuleGetFunction, Function*, Module, const char* name)                                \
  X(cuFuncSetAttribute, Function, FunctionAttribute, int value)                              \
  X(cuLaunchKernelEx, const LaunchConfig*, Function, void** parameters, void** extra)        \
  X(cuMemsetD32Async, DeviceAddress, unsigned value, std::size_t count, Stream)              \
  X(cuMemcpyDtoHAsync_v2, void* host, DeviceAddress, std::size_t bytes, Stream)              \
  X(cuMemcpyHtoDAsync_v2, DeviceAddress, const void* host, std::size_t bytes, Stream)        \
  X(cuMemcpy2DAsync_v2, const Copy2D*, Stream)                                               \
  X(cuMemHostAlloc, void** host, std::size_t bytes, unsigned flags)                          \
  X(cuEventCreate, Event*, unsigned flags)                                                   \
  X(cuEventRecord, Event, Stream)                                                            \
  X(cuEventQuery, Event)                                                                     \
  X(cuStreamIsCapturing, Stream, CaptureStatus*)                                             \
  X(cuStreamSynchronize, Stream)                                                             \
  X(cuTensorMapEncodeTiled, void* map, TensorElement, std::uint32_t rank, void* address,     \
    const std::uint64_t* sizes, const std::uint64_t* stride_bytes, const std::uint32_t* box, \
    const std::uint32_t* steps, TensorInterleave, TensorSwizzle, TensorL2Promotion, TensorFill)

struct Functions {
#define TILEWISE_DECLARE(name, ...) Result (*name)(__VA_ARGS__) = nullptr;
  TILEWISE_DRIVER_FUNCTIONS(TILEWISE_DECLARE)
#undef TILEWISE_DECLARE
};

}  // namespace tilewise::cuda::api
