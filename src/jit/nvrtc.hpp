// Finds, loads and calls NVRTC.
#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "jit/compiler.hpp"
#include "jit/nvrtc_api.hpp"

namespace tilewise::jit {

class Nvrtc {
 public:
  // TILEWISE_NVRTC if set. Otherwise the first usable one in the process, in `folders`, on the
  // loader's path or in a CUDA toolkit. Throws Unavailable, saying where it looked.
  static Nvrtc search(int newest_major, std::span<const std::filesystem::path> folders);

  [[nodiscard]] int major_version() const { return major_; }
  [[nodiscard]] std::string version() const;
  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

  // Differs between any two releases, and not between machines.
  [[nodiscard]] const std::string& release() const { return release_; }

  [[nodiscard]] std::vector<std::string> flags_for(const std::string& target) const;
  [[nodiscard]] Binary compile(const Program& program) const;

 private:
  Nvrtc(const std::string& library_name, int newest_major);

  void check(api::Result result, const char* call) const;

  api::Functions api_;
  int major_ = 0;
  int minor_ = 0;
  std::filesystem::path path_;
  std::string release_;
};

}  // namespace tilewise::jit
