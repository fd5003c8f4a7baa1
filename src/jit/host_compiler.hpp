// Turns C++ source into a loaded library with the system's compiler, through the cache on disk.
#pragma once

#include "jit/compiler.hpp"
#include "jit/shared_library.hpp"

namespace tilewise::jit {

// The program's target is a list of flags. The compiler is $CXX, or else c++, and is not needed for
// a program that is in the cache. Throws Unavailable if it is missing, and Error, with its log, if
// the program does not compile.
SharedLibrary load_host_program(const Program& program);

}  // namespace tilewise::jit
