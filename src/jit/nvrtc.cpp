#include "jit/nvrtc.hpp"

#include <array>
#include <cstdlib>
#include <memory>
#include <system_error>
#include <utility>

#include <tilewise/error.hpp>

#include "jit/shared_library.hpp"

namespace tilewise::jit {
namespace {

namespace fs = std::filesystem;

constexpr std::array kMajorVersions = {13, 12};
constexpr std::pair kOldestVersion = {12, 4};
constexpr std::pair kFirstVersionWithOwnCache = {12, 9};

struct Place {
  std::string description;
  fs::path folder;  // empty: the loader looks the name up
  bool must_be_loaded = false;
};

std::vector<Place> places_to_search(std::span<const fs::path> folders) {
  std::vector<Place> places = {{"this process", {}, true}};
  const auto add = [&](const fs::path& folder) { places.push_back({folder.string(), folder}); };
  for (const fs::path& folder : folders) {
    add(folder);
  }
  places.push_back({"the loader's path", {}});
  if (const char* home = std::getenv("CUDA_HOME"); home != nullptr && *home != '\0') {
    add(fs::path(home) / "lib64");
    add(fs::path(home) / "lib");
  }
  add("/usr/local/cuda/lib64");
  return places;
}

std::string library_name(int major) { return "libnvrtc.so." + std::to_string(major); }

bool exists_quietly(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(path, ignored);
}

}  // namespace

Nvrtc Nvrtc::search(int newest_major, std::span<const fs::path> folders) {
  if (const char* named = std::getenv("TILEWISE_NVRTC"); named != nullptr && *named != '\0') {
    try {
      return {named, newest_major};
    } catch (const Unavailable& error) {
      throw Unavailable(std::string("TILEWISE_NVRTC names no usable NVRTC: ") + error.what());
    }
  }

  std::string report;
  for (const Place& place : places_to_search(folders)) {
    report += "\n  " + place.description;
    for (const int major : kMajorVersions) {
      if (major > newest_major) {
        continue;
      }
      const std::string name = (place.folder / library_name(major)).string();
      if (place.must_be_loaded && !SharedLibrary::is_loaded(name)) {
        continue;
      }
      if (!place.folder.empty() && !exists_quietly(name)) {
        continue;
      }
      try {
        return {name, newest_major};
      } catch (const Unavailable& error) {
        report += std::string("\n    ") + error.what();
      }
    }
  }
  const std::string advice = newest_major < kMajorVersions.front()
                                 ? "The driver supports only CUDA " + std::to_string(newest_major) +
                                       ": run `pip install nvidia-cuda-nvrtc-cu12`"
                                 : "Run `pip install nvidia-cuda-nvrtc`";
  throw Unavailable("found no usable NVRTC, which compiles the GPU kernels. " + advice +
                    ", or set TILEWISE_NVRTC to the library's path. Looked in:" + report);
}

Nvrtc::Nvrtc(const std::string& library_name, int newest_major) {
  const SharedLibrary library(library_name);
#define TILEWISE_LOAD(result, name, ...) api_.name = library.function<decltype(api_.name)>(#name);
  TILEWISE_NVRTC_FUNCTIONS(TILEWISE_LOAD)
#undef TILEWISE_LOAD
  check(api_.nvrtcVersion(&major_, &minor_), "nvrtcVersion");
  path_ = library.file_of("nvrtcVersion");

  const std::string found = path_.string() + " is NVRTC " + version();
  if (std::pair(major_, minor_) < kOldestVersion) {
    throw Unavailable(found + ", and the oldest supported is " +
                      std::to_string(kOldestVersion.first) + "." +
                      std::to_string(kOldestVersion.second));
  }
  if (major_ > newest_major) {
    throw Unavailable(found + ", and the driver supports only CUDA " +
                      std::to_string(newest_major));
  }

  // NVRTC opens this by name alone, which fails in a folder that is not on the loader's path.
  const fs::path builtins = path_.parent_path() / ("libnvrtc-builtins.so." + version());
  if (exists_quietly(builtins)) {
    const SharedLibrary preloaded(builtins.string());
  }

  // NVRTC does not report its patch level; the file's size stands in for it.
  std::error_code ignored;
  release_ = version() + "+" + std::to_string(fs::file_size(path_, ignored));
}

std::string Nvrtc::version() const { return std::to_string(major_) + "." + std::to_string(minor_); }

std::vector<std::string> Nvrtc::flags_for(const std::string& target) const {
  std::vector<std::string> flags = {
      "--std=c++20",
      "--gpu-architecture=" + target,
      "--device-as-default-execution-space",
      "--no-source-include",  // a header from the working folder would escape the cache key
      "--prec-div=false",     // two units of FP32 rounding, and no call in the middle of a kernel
      "--fmad=false",         // kernels that repeat a computation must round it alike
      "--ptxas-options=--verbose",
  };
  // A hit in NVRTC's own cache comes without ptxas's report.
  if (std::pair(major_, minor_) >= kFirstVersionWithOwnCache) {
    flags.emplace_back("--no-cache");
  }
  return flags;
}

Binary Nvrtc::compile(const Program& program) const {
  std::vector<const char*> header_texts;
  std::vector<const char*> header_names;
  for (const Header& header : program.headers) {
    header_texts.push_back(header.text.data());
    header_names.push_back(header.name.data());
  }
  api::Program handle = nullptr;
  check(api_.nvrtcCreateProgram(&handle, program.source.c_str(), program.name.c_str(),
                                static_cast<int>(program.headers.size()), header_texts.data(),
                                header_names.data()),
        "nvrtcCreateProgram");
  const std::unique_ptr<api::Program, decltype(api_.nvrtcDestroyProgram)> destroy_on_exit(
      &handle, api_.nvrtcDestroyProgram);

  const std::vector<std::string> flags = flags_for(program.target);
  std::vector<const char*> flag_texts;
  flag_texts.reserve(flags.size());
  for (const std::string& flag : flags) {
    flag_texts.push_back(flag.c_str());
  }
  const api::Result outcome =
      api_.nvrtcCompileProgram(handle, static_cast<int>(flags.size()), flag_texts.data());

  Binary binary;
  std::size_t size = 0;
  check(api_.nvrtcGetProgramLogSize(handle, &size), "nvrtcGetProgramLogSize");
  binary.log.resize(size);
  check(api_.nvrtcGetProgramLog(handle, binary.log.data()), "nvrtcGetProgramLog");
  std::erase(binary.log, '\0');
  if (outcome != api::kSuccess) {
    throw Error("NVRTC " + version() + " could not compile " + program.name + " for " +
                program.target + " (" + api_.nvrtcGetErrorString(outcome) + "):\n" + binary.log);
  }

  check(api_.nvrtcGetCUBINSize(handle, &size), "nvrtcGetCUBINSize");
  if (size == 0) {
    throw Error("NVRTC made no machine code for " + program.name + ": the target is " +
                program.target + ", and must be a real architecture such as sm_90a");
  }
  binary.code.resize(size);
  check(api_.nvrtcGetCUBIN(handle, binary.code.data()), "nvrtcGetCUBIN");
  return binary;
}

void Nvrtc::check(api::Result result, const char* call) const {
  if (result == api::kSuccess) {
    return;
  }
  throw Error(std::string(call) + " failed: " + api_.nvrtcGetErrorString(result));
}

}  // namespace tilewise::jit
