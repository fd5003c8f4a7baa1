#include "cuda/driver/gpu.hpp"

#include <array>
#include <memory>
#include <vector>

#include <tilewise/error.hpp>

#include "cuda/driver/driver.hpp"

namespace tilewise::cuda {
namespace {

int initialise_and_count() {
  const api::Result result = driver().cuInit(0);
  int count = 0;
  if (result == api::kSuccess) {
    check(driver().cuDeviceGetCount(&count), "cuDeviceGetCount");
  } else if (result != api::kNoDevice) {
    throw Unavailable("the NVIDIA driver could not start: cuInit failed: " + describe(result));
  }
  if (count == 0) {
    throw Unavailable(
        "the NVIDIA driver sees no GPU: none is present, or CUDA_VISIBLE_DEVICES hides them all");
  }
  return count;
}

}  // namespace

int driver_version() {
  int version = 0;
  check(driver().cuDriverGetVersion(&version), "cuDriverGetVersion");
  return version;
}

int device_count() {
  static const int kCount = initialise_and_count();
  return kCount;
}

const Gpu& Gpu::get(int index) {
  const int count = device_count();
  if (index < 0 || index >= count) {
    throw InvalidArgument("there is no device cuda:" + std::to_string(index) +
                          "; the index must be from 0 to " + std::to_string(count - 1));
  }
  // Never destroyed: other threads may still be launching when the process exits.
  static const auto* const kAll = [count] {
    std::vector<std::unique_ptr<const Gpu>> all;
    all.reserve(count);
    for (int each = 0; each < count; ++each) {
      all.emplace_back(new Gpu(each));
    }
    return new auto(std::move(all));
  }();
  return *(*kAll)[index];
}

Gpu::Gpu(int index) {
  check(driver().cuDeviceGet(&device_, index), "cuDeviceGet");
  std::array<char, 256> name = {};
  check(driver().cuDeviceGetName(name.data(), name.size() - 1, device_), "cuDeviceGetName");
  name_ = name.data();

  const auto attribute = [this](api::DeviceAttribute which) {
    int value = 0;
    check(driver().cuDeviceGetAttribute(&value, which, device_), "cuDeviceGetAttribute");
    return value;
  };
  architecture_ = (10 * attribute(api::DeviceAttribute::CapabilityMajor)) +
                  attribute(api::DeviceAttribute::CapabilityMinor);
  multiprocessors_ = attribute(api::DeviceAttribute::Multiprocessors);
  shared_bytes_per_block_ = attribute(api::DeviceAttribute::SharedBytesPerBlockOptIn);
  l2_bytes_ = attribute(api::DeviceAttribute::L2Bytes);
}

// Retained on first use, since a context takes hundreds of megabytes on its device.
// Threads that race here all get the same one.
void* Gpu::primary_context() const {
  api::Context context = context_.load(std::memory_order_acquire);
  if (context == nullptr) {
    check(driver().cuDevicePrimaryCtxRetain(&context, device_), "cuDevicePrimaryCtxRetain");
    context_.store(context, std::memory_order_release);
  }
  return context;
}

ContextScope::ContextScope(const Gpu& gpu) {
  api::Context wanted = gpu.primary_context();
  api::Context current = nullptr;
  check(driver().cuCtxGetCurrent(&current), "cuCtxGetCurrent");
  if (current == wanted) {
    return;
  }
  check(driver().cuCtxPushCurrent_v2(wanted), "cuCtxPushCurrent");
  pushed_ = true;
}

ContextScope::~ContextScope() {
  api::Context popped = nullptr;
  if (pushed_) {
    driver().cuCtxPopCurrent_v2(&popped);
  }
}

void fill_words(void* address, unsigned value, std::size_t count, void* stream) {
  if (count == 0) {
    return;
  }
  check(driver().cuMemsetD32Async(reinterpret_cast<api::DeviceAddress>(address), value, count,
                                  stream),
        "cuMemsetD32Async");
}

bool is_capturing(void* stream) {
  api::CaptureStatus status = api::CaptureStatus::None;
  check(driver().cuStreamIsCapturing(stream, &status), "cuStreamIsCapturing");
  return status != api::CaptureStatus::None;
}

void copy_to_host(void* host, const void* device, std::size_t bytes, void* stream) {
  if (bytes == 0) {
    return;
  }
  check(driver().cuMemcpyDtoHAsync_v2(host, reinterpret_cast<api::DeviceAddress>(device), bytes,
                                      stream),
        "cuMemcpyDtoHAsync");
  check(driver().cuStreamSynchronize(stream), "cuStreamSynchronize");
}

}  // namespace tilewise::cuda
