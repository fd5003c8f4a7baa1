// A library opened at run time, so that tilewise loads on machines that lack it.
#pragma once

#include <filesystem>
#include <string>

namespace tilewise::jit {

// Never closed: NVIDIA's libraries start threads and register exit handlers.
class SharedLibrary {
 public:
  // `name` is a path, or a file name for the loader to look up.
  // Throws Unavailable with the loader's reason.
  explicit SharedLibrary(std::string name);

  static bool is_loaded(const std::string& name);

  // Throws Unavailable when the library has no such function.
  template <typename Pointer>
  Pointer function(const char* name) const {
    return reinterpret_cast<Pointer>(address_of(name));
  }

  // The file that the loader took `function_name` from.
  [[nodiscard]] std::filesystem::path file_of(const char* function_name) const;

 private:
  void* address_of(const char* function_name) const;

  std::string name_;
  void* handle_;
};

}  // namespace tilewise::jit
