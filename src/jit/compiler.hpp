// Turns CUDA source into machine code with NVRTC, through a cache on disk.
#pragma once

#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <string_view>

namespace tilewise::jit {

struct Header {
  std::string_view name;  // as #include spells it; both views are followed by a NUL
  std::string_view text;
};

struct Program {
  std::string name;  // for people: it appears in errors and in the cache entry's file name
  std::string source;
  std::span<const Header> headers;
  std::string target;  // "sm_90a"
};

struct Binary {
  std::string code;  // a cubin, or a shared library
  std::string log;   // with ptxas's resource report; kept in the cache too
  bool from_cache = false;
  std::string cache_failure = {};  // why it could not be kept for the next process, if so
};

class Nvrtc;

// One loaded NVRTC. Safe to use from many threads at once.
class Compiler {
 public:
  // The first NVRTC found whose major version is at most `newest_major`, since a driver cannot
  // load code from a later one. Loaded once. Throws Unavailable, saying where it looked.
  static const Compiler& find(int newest_major);

  // Another folder in which `find` looks for NVRTC.
  static void add_search_folder(const std::filesystem::path& folder);

  [[nodiscard]] std::string version() const;  // "13.0"
  [[nodiscard]] const std::filesystem::path& path() const;

  // Throws Error, with the compiler's log, when the program does not compile.
  [[nodiscard]] Binary build(const Program& program) const;

 private:
  explicit Compiler(std::shared_ptr<const Nvrtc> nvrtc);

  std::shared_ptr<const Nvrtc> nvrtc_;
};

// Where binaries are kept: TILEWISE_CACHE_DIR, else tilewise/ in the user's cache folder.
// Empty when the environment names neither.
std::filesystem::path cache_folder();

}  // namespace tilewise::jit
