#include <string>

#include <tilewise/error.hpp>

#include "cuda/driver/driver.hpp"
#include "cuda/driver/gpu.hpp"

namespace tilewise::cuda {

Kernel::Kernel(const Gpu& gpu, std::string_view cubin, const char* entry, int shared_bytes,
               bool may_overlap)
    : entry_(entry), shared_bytes_(shared_bytes), may_overlap_(may_overlap) {
  if (shared_bytes > gpu.shared_bytes_per_block()) {
    throw Unavailable(entry_ + " needs " + std::to_string(shared_bytes) +
                      " bytes of shared memory, and " + gpu.name() + " has " +
                      std::to_string(gpu.shared_bytes_per_block()));
  }
  const auto check_step = [&](api::Result result, const char* call) {
    if (result != api::kSuccess) {
      throw_failure(result, call + (" for " + entry_));
    }
  };
  const RelaxedCapture relaxed;
  api::Module module = nullptr;
  check_step(driver().cuModuleLoadData(&module, cubin.data()), "cuModuleLoadData");
  check_step(driver().cuModuleGetFunction(&function_, module, entry), "cuModuleGetFunction");
  check_step(driver().cuFuncSetAttribute(function_, api::FunctionAttribute::MaxDynamicSharedBytes,
                                         shared_bytes),
             "cuFuncSetAttribute");
}

void Kernel::launch(const Launch& launch, const void* parameter_block) const {
  if (launch.blocks == 0) {
    return;
  }

  api::LaunchAttribute overlap = {api::LaunchAttributeId::OverlapsPrevious, {1}};
  const api::LaunchConfig config = {
      .grid = {launch.blocks, 1, 1},
      .block = {launch.threads, 1, 1},
      .shared_bytes = static_cast<unsigned>(shared_bytes_),
      .stream = launch.stream,
      .attributes = &overlap,
      .attribute_count = launch.overlaps_previous && may_overlap_ ? 1U : 0U};
  void* parameter = const_cast<void*>(parameter_block);  // the driver only reads it
  const api::Result result = driver().cuLaunchKernelEx(&config, function_, &parameter, nullptr);
  if (result != api::kSuccess) {
    throw_failure(result, "cuLaunchKernelEx for " + entry_);
  }
}

}  // namespace tilewise::cuda
