// The part of nvrtc.h that we use, so that building needs no toolkit. A test compares the two.
#pragma once

#include <cstddef>

namespace tilewise::jit::api {

using Result = int;
using Program = struct OpaqueProgram*;

inline constexpr Result kSuccess = 0;

// X(result, name, parameters...)
#define TILEWISE_NVRTC_FUNCTIONS(X)                                                               \
  X(Result, nvrtcVersion, int* major, int* minor)                                                 \
  X(const char*, nvrtcGetErrorString, Result)                                                     \
  X(Result, nvrtcCreateProgram, Program*, const char* source, const char* name, int header_count, \
    const char* const* header_texts, const char* const* header_names)                             \
  X(Result, nvrtcDestroyProgram, Program*)                                                        \
  X(Result, nvrtcCompileProgram, Program, int flag_count, const char* const* flags)               \
  X(Result, nvrtcGetProgramLogSize, Program, std::size_t*)                                        \
  X(Result, nvrtcGetProgramLog, Program, char*)                                                   \
  X(Result, nvrtcGetCUBINSize, Program, std::size_t*)                                             \
  X(Result, nvrtcGetCUBIN, Program, char*)

struct Functions {
#define TILEWISE_DECLARE(result, name, ...) result (*name)(__VA_ARGS__) = nullptr;
  TILEWISE_NVRTC_FUNCTIONS(TILEWISE_DECLARE)
#undef TILEWISE_DECLARE
};

}  // namespace tilewise::jit::api
