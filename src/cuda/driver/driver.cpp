#include "cuda/driver/driver.hpp"

#include <tilewise/error.hpp>

#include "jit/shared_library.hpp"

namespace tilewise::cuda {
namespace {

constexpr int kOldestVersion = 12010;  // the first to pass more than 4 KB of kernel parameters

std::string version_text(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

jit::SharedLibrary open_driver() {
  try {
    return jit::SharedLibrary("libcuda.so.1");
  } catch (const Unavailable& error) {
    throw Unavailable(std::string("no NVIDIA driver was found: ") + error.what());
  }
}

api::Functions load_driver() {
  const jit::SharedLibrary library = open_driver();
  api::Functions functions;
#define TILEWISE_LOAD(name, ...) functions.name = library.function<decltype(functions.name)>(#name);
  // An old driver lacks some functions, and its version explains that better than their names.
  TILEWISE_LOAD(cuDriverGetVersion, int*)
  int version = 0;
  if (functions.cuDriverGetVersion(&version) != api::kSuccess) {
    throw Unavailable(
        "no NVIDIA driver was found: " + library.file_of("cuDriverGetVersion").string() +
        " reports no version, so it may be the CUDA toolkit's stub");
  }
  if (version < kOldestVersion) {
    throw Unavailable("the NVIDIA driver is too old: it supports CUDA " + version_text(version) +
                      ", and tilewise needs " + version_text(kOldestVersion) + " or later");
  }
  TILEWISE_DRIVER_FUNCTIONS(TILEWISE_LOAD)
#undef TILEWISE_LOAD
  return functions;
}

}  // namespace

const api::Functions& driver() {
  static const api::Functions kFunctions = load_driver();
  return kFunctions;
}

std::string describe(api::Result result) {
  const char* text = nullptr;
  const char* name = nullptr;
  if (driver().cuGetErrorString(result, &text) != api::kSuccess ||
      driver().cuGetErrorName(result, &name) != api::kSuccess) {
    return "CUDA error " + std::to_string(result);
  }
  return std::string(text) + " (" + name + ")";
}

void throw_failure(api::Result result, std::string_view call) {
  throw Error(std::string(call) + " failed: " + describe(result));
}

RelaxedCapture::RelaxedCapture() {
  check(driver_.cuThreadExchangeStreamCaptureMode(&other_mode_),
        "cuThreadExchangeStreamCaptureMode");
}

RelaxedCapture::~RelaxedCapture() { driver_.cuThreadExchangeStreamCaptureMode(&other_mode_); }

}  // namespace tilewise::cuda
