#include "jit/host_compiler.hpp"

#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdlib>
#include <fstream>
#include <sstream>
#include <system_error>

#include <tilewise/error.hpp>

#include "jit/disk_cache.hpp"

namespace tilewise::jit {
namespace {

namespace fs = std::filesystem;

// Without contraction, the forward and backward programs round a score alike.
constexpr std::string_view kFlags =
    "-std=c++20 -O3 -fPIC -shared -fvisibility=hidden -fopenmp-simd -fwrapv -ffp-contract=off "
    "-fno-math-errno -fno-trapping-math -fno-exceptions -Werror=return-type";

[[noreturn]] void fail(const std::string& what, int number = errno) {
  throw Error(what + ": " + std::generic_category().message(number));
}

class BuildFolder {
 public:
  BuildFolder() {
    std::error_code missing;
    const fs::path parent = fs::temp_directory_path(missing);
    std::string name = parent / "tilewise-XXXXXX";
    if (missing || mkdtemp(name.data()) == nullptr) {
      fail("cannot make a temporary folder to compile in", missing ? missing.value() : errno);
    }
    path_ = name;
  }
  BuildFolder(const BuildFolder&) = delete;
  BuildFolder& operator=(const BuildFolder&) = delete;
  ~BuildFolder() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }

  [[nodiscard]] const fs::path& path() const { return path_; }

  void write(std::string_view name, std::string_view text) const {
    fs::create_directories((path_ / name).parent_path());
    if (!(std::ofstream(path_ / name) << text << std::flush)) {
      fail("cannot write " + (path_ / name).string());
    }
  }

  [[nodiscard]] std::string read(std::string_view name) const {
    std::ostringstream text;
    text << std::ifstream(path_ / name, std::ios::binary).rdbuf();
    return text.str();
  }

 private:
  fs::path path_;
};

// Through the shell, as CXX may have arguments. Gives the exit status.
int run_in(const fs::path& folder, const std::string& command) {
  std::string script = command + R"( -I"$0" "$0/program.cpp" -o "$0/program.so" >"$0/log" 2>&1)";
  std::string shell = "/bin/sh";
  std::string option = "-c";
  std::string path = folder;
  const std::array<char*, 5> arguments = {shell.data(), option.data(), script.data(), path.data()};
  pid_t child = 0;
  if (const int error =
          posix_spawn(&child, shell.c_str(), nullptr, nullptr, arguments.data(), environ)) {
    fail("cannot start the C++ compiler", error);
  }
  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  return WEXITSTATUS(status);
}

Binary compile(const Program& program) {
  const char* chosen = std::getenv("CXX");
  const std::string compiler = chosen != nullptr && *chosen != '\0' ? chosen : "c++";
  const BuildFolder folder;
  folder.write("program.cpp", program.source);
  for (const Header& header : program.headers) {
    folder.write(header.name, header.text);
  }
  const int status =
      run_in(folder.path(), compiler + " " + std::string(kFlags) + " " + program.target);
  if (status == 126 || status == 127) {  // the shell's, for a command that it cannot run
    throw Unavailable(program.name + " needs a C++20 compiler, but '" + compiler +
                      "' cannot be run; install g++ or clang++, or name one in CXX");
  }
  Binary binary = {folder.read("program.so"), folder.read("log")};
  if (status != 0 || binary.code.empty()) {
    throw Error("'" + compiler + "' could not compile " + program.name + ":\n" + binary.log);
  }
  return binary;
}

// From memory, as the cache and the temporary folder may forbid execution. The file stays open, so
// that the loader never sees its name again.
SharedLibrary load(const std::string& bytes) {
  const int file = memfd_create("tilewise", MFD_CLOEXEC);
  if (file < 0 || write(file, bytes.data(), bytes.size()) != std::ssize(bytes)) {
    fail("cannot load a compiled program");
  }
  return SharedLibrary("/proc/self/fd/" + std::to_string(file));
}

}  // namespace

SharedLibrary load_host_program(const Program& program) {
  const std::array flags = {std::string(kFlags)};
  return load(cached(entry_name(program, flags, TILEWISE_PROCESSOR), [&] {
                return compile(program);
              }).code);
}

}  // namespace tilewise::jit
