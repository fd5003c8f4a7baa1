// Our declarations of the driver's and NVRTC's functions, against the toolkit's own headers.
#include <gtest/gtest.h>

#if __has_include(<cuda.h>) && __has_include(<nvrtc.h>)

#include <cuda.h>
#include <nvrtc.h>

#include <cstddef>
#include <string>
#include <type_traits>

#include "cuda/driver/api.hpp"
#include "jit/nvrtc_api.hpp"

namespace tilewise {
namespace {

namespace api = cuda::api;

template <class T>
std::string calling_convention_of() {
  if constexpr (std::is_pointer_v<T>) {
    // Handles and records are opaque here; the layout tests cover the records that we fill.
    using Target = std::remove_pointer_t<T>;
    if constexpr (std::is_scalar_v<Target>) {
      return "*" + calling_convention_of<Target>();
    } else {
      return "*";
    }
  } else {
    static_assert(std::is_integral_v<T> || std::is_enum_v<T>);
    return "int" + std::to_string(8 * sizeof(T));
  }
}

template <class Pointer>
struct Signature;

template <class Result, class... Parameters>
struct Signature<Result (*)(Parameters...)> {
  static std::string text() {
    return (calling_convention_of<Result>() + ... + (", " + calling_convention_of<Parameters>()));
  }
};

// cuda.h renames a function with a macro when a later version replaces it.
#define SPELLING_AFTER_MACROS(name) #name
#define EXPECT_SAME_FUNCTION(Table, name, spelling)                                         \
  EXPECT_STREQ(spelling, SPELLING_AFTER_MACROS(name));                                      \
  EXPECT_EQ(Signature<decltype(Table::name)>::text(), Signature<decltype(&::name)>::text()) \
      << #name;

TEST(Declarations, DriverFunctions){
#define COMPARE(name, ...) EXPECT_SAME_FUNCTION(api::Functions, name, #name)
    TILEWISE_DRIVER_FUNCTIONS(COMPARE)
#undef COMPARE
}

TEST(Declarations, NvrtcFunctions){
#define COMPARE(result, name, ...) EXPECT_SAME_FUNCTION(jit::api::Functions, name, #name)
    TILEWISE_NVRTC_FUNCTIONS(COMPARE)
#undef COMPARE
}

#define EXPECT_SAME_VALUE(ours, theirs) EXPECT_EQ(static_cast<int>(ours), static_cast<int>(theirs))

TEST(Declarations, Constants) {
  using enum api::DeviceAttribute;
  EXPECT_SAME_VALUE(jit::api::kSuccess, NVRTC_SUCCESS);
  EXPECT_SAME_VALUE(api::kSuccess, CUDA_SUCCESS);
  EXPECT_SAME_VALUE(api::kNoDevice, CUDA_ERROR_NO_DEVICE);
  EXPECT_SAME_VALUE(api::kNotReady, CUDA_ERROR_NOT_READY);
  EXPECT_SAME_VALUE(api::kEventWithoutTiming, CU_EVENT_DISABLE_TIMING);
  EXPECT_SAME_VALUE(api::CaptureStatus::None, CU_STREAM_CAPTURE_STATUS_NONE);
  EXPECT_SAME_VALUE(api::MemoryType::Host, CU_MEMORYTYPE_HOST);
  EXPECT_SAME_VALUE(api::MemoryType::Device, CU_MEMORYTYPE_DEVICE);
  EXPECT_SAME_VALUE(Multiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  EXPECT_SAME_VALUE(L2Bytes, CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE);
  EXPECT_SAME_VALUE(CapabilityMajor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
  EXPECT_SAME_VALUE(CapabilityMinor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  EXPECT_SAME_VALUE(SharedBytesPerBlockOptIn,
                    CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  EXPECT_SAME_VALUE(api::FunctionAttribute::MaxDynamicSharedBytes,
                    CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
  EXPECT_SAME_VALUE(api::CaptureMode::Global, CU_STREAM_CAPTURE_MODE_GLOBAL);
  EXPECT_SAME_VALUE(api::CaptureMode::Relaxed, CU_STREAM_CAPTURE_MODE_RELAXED);
  EXPECT_SAME_VALUE(api::LaunchAttributeId::Ignore, CU_LAUNCH_ATTRIBUTE_IGNORE);
  EXPECT_SAME_VALUE(api::LaunchAttributeId::OverlapsPrevious,
                    CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
  EXPECT_SAME_VALUE(api::TensorElement::U8, CU_TENSOR_MAP_DATA_TYPE_UINT8);
  EXPECT_SAME_VALUE(api::TensorElement::U16, CU_TENSOR_MAP_DATA_TYPE_UINT16);
  EXPECT_SAME_VALUE(api::TensorElement::U32, CU_TENSOR_MAP_DATA_TYPE_UINT32);
  EXPECT_SAME_VALUE(api::TensorElement::U64, CU_TENSOR_MAP_DATA_TYPE_UINT64);
  EXPECT_SAME_VALUE(api::TensorInterleave::None, CU_TENSOR_MAP_INTERLEAVE_NONE);
  EXPECT_SAME_VALUE(api::TensorSwizzle::Bytes128, CU_TENSOR_MAP_SWIZZLE_128B);
  EXPECT_SAME_VALUE(api::TensorL2Promotion::Bytes128, CU_TENSOR_MAP_L2_PROMOTION_L2_128B);
  EXPECT_SAME_VALUE(api::TensorFill::Zero, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

TEST(Declarations, Layouts) {
  EXPECT_EQ(sizeof(api::LaunchAttribute), sizeof(CUlaunchAttribute));
  EXPECT_EQ(offsetof(api::LaunchAttribute, value), offsetof(CUlaunchAttribute, value));
  EXPECT_EQ(sizeof(api::LaunchConfig), sizeof(CUlaunchConfig));
  EXPECT_EQ(offsetof(api::LaunchConfig, grid), offsetof(CUlaunchConfig, gridDimX));
  EXPECT_EQ(offsetof(api::LaunchConfig, block), offsetof(CUlaunchConfig, blockDimX));
  EXPECT_EQ(offsetof(api::LaunchConfig, shared_bytes), offsetof(CUlaunchConfig, sharedMemBytes));
  EXPECT_EQ(offsetof(api::LaunchConfig, stream), offsetof(CUlaunchConfig, hStream));
  EXPECT_EQ(offsetof(api::LaunchConfig, attributes), offsetof(CUlaunchConfig, attrs));
  EXPECT_EQ(offsetof(api::LaunchConfig, attribute_count), offsetof(CUlaunchConfig, numAttrs));
  EXPECT_EQ(sizeof(api::Copy2D), sizeof(CUDA_MEMCPY2D));
  EXPECT_EQ(offsetof(api::Copy2D, from.type), offsetof(CUDA_MEMCPY2D, srcMemoryType));
  EXPECT_EQ(offsetof(api::Copy2D, from.host), offsetof(CUDA_MEMCPY2D, srcHost));
  EXPECT_EQ(offsetof(api::Copy2D, from.pitch), offsetof(CUDA_MEMCPY2D, srcPitch));
  EXPECT_EQ(offsetof(api::Copy2D, to.type), offsetof(CUDA_MEMCPY2D, dstMemoryType));
  EXPECT_EQ(offsetof(api::Copy2D, to.device), offsetof(CUDA_MEMCPY2D, dstDevice));
  EXPECT_EQ(offsetof(api::Copy2D, to.pitch), offsetof(CUDA_MEMCPY2D, dstPitch));
  EXPECT_EQ(offsetof(api::Copy2D, row_bytes), offsetof(CUDA_MEMCPY2D, WidthInBytes));
  EXPECT_EQ(offsetof(api::Copy2D, rows), offsetof(CUDA_MEMCPY2D, Height));
}

}  // namespace
}  // namespace tilewise

#else

TEST(Declarations, MatchTheToolkit) { GTEST_SKIP() << "no CUDA toolkit was found"; }

#endif
