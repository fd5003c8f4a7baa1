#include "jit/shared_library.hpp"

#include <dlfcn.h>

#include <utility>

#include <tilewise/error.hpp>

namespace tilewise::jit {

SharedLibrary::SharedLibrary(std::string name)
    : name_(std::move(name)), handle_(dlopen(name_.c_str(), RTLD_LAZY | RTLD_LOCAL)) {
  if (handle_ == nullptr) {
    throw Unavailable(dlerror());
  }
}

bool SharedLibrary::is_loaded(const std::string& name) {
  return dlopen(name.c_str(), RTLD_LAZY | RTLD_NOLOAD) != nullptr;
}

std::filesystem::path SharedLibrary::file_of(const char* function_name) const {
  Dl_info info{};
  dladdr(address_of(function_name), &info);
  return info.dli_fname;
}

void* SharedLibrary::address_of(const char* function_name) const {
  void* address = dlsym(handle_, function_name);
  if (address == nullptr) {
    throw Unavailable(name_ + " has no function " + function_name);
  }
  return address;
}

}  // namespace tilewise::jit
