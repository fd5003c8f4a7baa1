// A stand-in for libcuda.so.1 that records what it is asked and runs no kernel.
// Device 0 is a Hopper GPU and device 1 a Pascal one; device memory is the host's.
#pragma once

#include <string>
#include <vector>

#include "cuda/driver/api.hpp"
#include "cuda/driver/tensor_map.hpp"

namespace tilewise::test {

inline constexpr cuda::api::Result kFakeFailure = 999;

struct RecordedLaunch {
  cuda::api::LaunchConfig config;
  std::vector<cuda::api::LaunchAttribute> attributes;
  const void* parameter_block;
};

struct FakeDriver {
  int version = 13000;
  std::string failing_call;  // it returns `failure`
  cuda::api::Result failure = kFakeFailure;
  bool capturing = false;  // loading a module then fails unless the thread's mode is relaxed
  bool busy = false;       // no event has been reached

  std::vector<std::string> calls;
  std::vector<RecordedLaunch> launches;
  std::vector<cuda::TensorMapShape> tensor_maps;
  int shared_bytes_allowed = 0;
};

FakeDriver& fake_driver();

// Of the calling thread; -1 when no context is current.
int fake_current_device();
cuda::api::CaptureMode fake_capture_mode();

}  // namespace tilewise::test
