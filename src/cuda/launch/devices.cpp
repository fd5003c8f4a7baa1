#include "cuda/launch/devices.hpp"

#include <cstdint>
#include <cstdlib>
#include <vector>

#include <tilewise/error.hpp>

#include "cuda/backend.hpp"

namespace tilewise::cuda {
namespace {

std::string why_unsupported(const Gpu& gpu) {
  if (gpu.architecture() >= kOldestArchitecture) {
    return "";
  }
  return gpu.name() + " is an unsupported GPU: its architecture is sm_" +
         std::to_string(gpu.architecture()) + ", and the kernels need sm_80 (A100) or later";
}

}  // namespace

const Gpu& supported_gpu(int index) {
  const Gpu& gpu = Gpu::get(index);
  if (const std::string reason = why_unsupported(gpu); !reason.empty()) {
    throw Unavailable(reason);
  }
  return gpu;
}

Hardware hardware_of(const Gpu& gpu) {
  const Hardware real = {gpu.multiprocessors(), gpu.l2_bytes(), gpu.architecture(),
                         gpu.architecture(), gpu.shared_bytes_per_block()};
  return real.as_forced(problem::Overrides::from_environment());
}

std::vector<DeviceStatus> devices() {
  std::vector<DeviceStatus> found;
  for (int index = 0; index < device_count(); ++index) {
    const Gpu& gpu = Gpu::get(index);
    found.push_back({gpu.name(), gpu.architecture(), why_unsupported(gpu)});
  }
  return found;
}

const jit::Compiler& compiler() { return jit::Compiler::find(driver_version() / 1000); }

std::vector<core::i64> read_back(const core::IndexArray& array, int count, int device,
                                 void* stream) {
  std::vector<core::i64> values(count);
  if (count == 0) {
    return values;
  }
  // One copy covers the whole span, whichever way the stride runs.
  const core::i64 bytes = array.wide ? 8 : 4;
  const core::i64 reach = (count - 1) * array.stride;
  const core::i64 lowest = std::min<core::i64>(reach, 0) * bytes;
  std::vector<char> span((std::abs(reach) + 1) * bytes);
  const ContextScope context(Gpu::get(device));
  copy_to_host(span.data(), static_cast<const char*>(array.data) + lowest, span.size(), stream);

  const core::IndexArray copy = {span.data() - lowest, array.stride, array.wide};
  for (int index = 0; index < count; ++index) {
    values[index] = copy[index];
  }
  return values;
}

}  // namespace tilewise::cuda
