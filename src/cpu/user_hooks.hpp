#pragma once

#include <span>

#include "core/problem.hpp"
#include "cpu/user/tile.hpp"
#include "jit/compiler.hpp"

namespace tilewise::cpu {

// What the hooks are compiled against, embedded when the library is built.
std::span<const jit::Header> hook_headers();

// The problem's user variant, for the selected instruction set. Compiled once in a process.
const UserHooks& compiled_hooks(const core::AttentionProblem& problem);

}  // namespace tilewise::cpu
