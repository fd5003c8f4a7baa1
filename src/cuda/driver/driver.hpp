// Loads the NVIDIA driver and turns its results into exceptions. Private to this folder.
#pragma once

#include <string>
#include <string_view>

#include "cuda/driver/api.hpp"

namespace tilewise::cuda {

// Throws Unavailable when the driver is missing or too old. Does not initialise it.
const api::Functions& driver();

// "an illegal memory access was encountered (CUDA_ERROR_ILLEGAL_ADDRESS)"
std::string describe(api::Result result);

[[noreturn]] void throw_failure(api::Result result, std::string_view call);

inline void check(api::Result result, const char* call) {
  if (result != api::kSuccess) {
    throw_failure(result, call);
  }
}

// Lets this thread do one-time set-up without invalidating a graph that is being captured.
class RelaxedCapture {
 public:
  RelaxedCapture();
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;
  ~RelaxedCapture();

 private:
  const api::Functions& driver_ = driver();
  api::CaptureMode other_mode_ = api::CaptureMode::Relaxed;
};

}  // namespace tilewise::cuda
