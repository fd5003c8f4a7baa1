#include "driver/fake_driver.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdio>
#include <cstring>
#include <utility>

namespace tilewise::test {
namespace {

using namespace cuda::api;

constexpr Result kNoContext = 201;
constexpr Result kNotWhileCapturing = 900;

std::array<int, 2> primary_contexts = {0, 1};  // each holds its device's index
thread_local std::vector<Context> context_stack;
thread_local CaptureMode capture_mode = CaptureMode::Global;

Result record(const char* call) {
  FakeDriver& fake = fake_driver();
  fake.calls.emplace_back(call);
  return fake.failing_call == call ? fake.failure : kSuccess;
}

Result record_in_context(const char* call) {
  return context_stack.empty() ? kNoContext : record(call);
}

}  // namespace

FakeDriver& fake_driver() {
  static FakeDriver fake;
  return fake;
}

int fake_current_device() {
  return context_stack.empty() ? -1 : *static_cast<int*>(context_stack.back());
}

CaptureMode fake_capture_mode() { return capture_mode; }

extern "C" {

// A definition below that strays from our declaration does not compile.
#define DECLARE(name, ...) Result name(__VA_ARGS__);
TILEWISE_DRIVER_FUNCTIONS(DECLARE)
#undef DECLARE

Result cuDriverGetVersion(int* version) {
  *version = fake_driver().version;
  return record(__func__);
}

Result cuGetErrorName(Result result, const char** name) {
  *name = "CUDA_ERROR_FAKE";
  return result == kFakeFailure ? kSuccess : kFakeFailure;
}

Result cuGetErrorString(Result result, const char** text) {
  *text = "the fake driver refused";
  return result == kFakeFailure ? kSuccess : kFakeFailure;
}

Result cuInit(unsigned /*flags*/) { return record(__func__); }

Result cuDeviceGetCount(int* count) {
  *count = primary_contexts.size();
  return record(__func__);
}

Result cuDeviceGet(Device* device, int index) {
  *device = index;
  return record(__func__);
}

Result cuDeviceGetName(char* name, int capacity, Device device) {
  std::snprintf(name, capacity, "Fake %s", device == 0 ? "Hopper" : "Pascal");
  return record(__func__);
}

Result cuDeviceGetAttribute(int* value, DeviceAttribute attribute, Device device) {
  const bool hopper = device == 0;
  switch (attribute) {
    case DeviceAttribute::Multiprocessors:
      *value = hopper ? 132 : 30;
      break;
    case DeviceAttribute::L2Bytes:
      *value = (hopper ? 50 : 3) << 20;
      break;
    case DeviceAttribute::CapabilityMajor:
      *value = hopper ? 9 : 6;
      break;
    case DeviceAttribute::CapabilityMinor:
      *value = hopper ? 0 : 1;
      break;
    case DeviceAttribute::SharedBytesPerBlockOptIn:
      *value = (hopper ? 227 : 48) << 10;
      break;
  }
  return record(__func__);
}

Result cuDevicePrimaryCtxRetain(Context* context, Device device) {
  *context = &primary_contexts.at(device);
  return record(__func__);
}

Result cuCtxGetCurrent(Context* context) {
  *context = context_stack.empty() ? nullptr : context_stack.back();
  return record(__func__);
}

Result cuCtxPushCurrent_v2(Context context) {
  context_stack.push_back(context);
  return record(__func__);
}

Result cuCtxPopCurrent_v2(Context* context) {
  *context = context_stack.back();
  context_stack.pop_back();
  return record(__func__);
}

Result cuThreadExchangeStreamCaptureMode(CaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return record(__func__);
}

Result cuModuleLoadData(Module* /*module*/, const void* /*image*/) {
  const bool forbidden = fake_driver().capturing && capture_mode != CaptureMode::Relaxed;
  return forbidden ? kNotWhileCapturing : record_in_context(__func__);
}

Result cuModuleGetFunction(Function* /*function*/, Module /*module*/, const char* /*name*/) {
  return record_in_context(__func__);
}

Result cuFuncSetAttribute(Function /*function*/, FunctionAttribute /*attribute*/, int value) {
  fake_driver().shared_bytes_allowed = value;
  return record_in_context(__func__);
}

Result cuLaunchKernelEx(const LaunchConfig* config, Function /*function*/, void** parameters,
                        void** /*extra*/) {
  fake_driver().launches.push_back(
      {*config, {config->attributes, config->attributes + config->attribute_count}, *parameters});
  return record_in_context(__func__);
}

Result cuMemsetD32Async(DeviceAddress address, unsigned value, std::size_t count,
                        Stream /*stream*/) {
  std::fill_n(std::bit_cast<unsigned*>(address), count, value);
  return record_in_context(__func__);
}

Result cuMemcpyDtoHAsync_v2(void* host, DeviceAddress address, std::size_t bytes,
                            Stream /*stream*/) {
  std::memcpy(host, std::bit_cast<void*>(address), bytes);
  return record_in_context(__func__);
}

Result cuMemcpyHtoDAsync_v2(DeviceAddress address, const void* host, std::size_t bytes,
                            Stream /*stream*/) {
  std::memcpy(std::bit_cast<void*>(address), host, bytes);
  return record_in_context(__func__);
}

Result cuMemcpy2DAsync_v2(const Copy2D* copy, Stream /*stream*/) {
  for (std::size_t row = 0; row < copy->rows; ++row) {
    std::memcpy(std::bit_cast<char*>(copy->to.device) + (row * copy->to.pitch),
                static_cast<char*>(copy->from.host) + (row * copy->from.pitch), copy->row_bytes);
  }
  return record_in_context(__func__);
}

Result cuMemHostAlloc(void** host, std::size_t bytes, unsigned /*flags*/) {
  static std::vector<std::vector<char>> allocations;
  *host = allocations.emplace_back(bytes).data();
  return record_in_context(__func__);
}

Result cuEventCreate(Event* /*event*/, unsigned /*flags*/) { return record_in_context(__func__); }

Result cuEventRecord(Event /*event*/, Stream /*stream*/) { return record_in_context(__func__); }

Result cuEventQuery(Event /*event*/) {
  return fake_driver().busy ? kNotReady : record_in_context(__func__);
}

Result cuStreamIsCapturing(Stream /*stream*/, CaptureStatus* status) {
  *status = fake_driver().capturing ? CaptureStatus::Active : CaptureStatus::None;
  return record_in_context(__func__);
}

Result cuStreamSynchronize(Stream /*stream*/) { return record_in_context(__func__); }

Result cuTensorMapEncodeTiled(void* /*map*/, TensorElement element, std::uint32_t rank,
                              void* address, const std::uint64_t* sizes,
                              const std::uint64_t* stride_bytes, const std::uint32_t* box,
                              const std::uint32_t* /*steps*/, TensorInterleave /*interleave*/,
                              TensorSwizzle /*swizzle*/, TensorL2Promotion /*promotion*/,
                              TensorFill /*fill*/) {
  constexpr std::array kBytesOfElement = {1, 2, 4, 4, 8};
  cuda::TensorMapShape shape = {.address = address,
                                .rank = static_cast<int>(rank),
                                .element_bytes = kBytesOfElement.at(static_cast<int>(element))};
  std::copy_n(sizes, rank, shape.sizes.begin());
  std::copy_n(stride_bytes, rank - 1, shape.stride_bytes.begin());
  std::copy_n(box, rank, shape.box.begin());
  fake_driver().tensor_maps.push_back(shape);
  return record_in_context(__func__);
}

}  // extern "C"

}  // namespace tilewise::test
