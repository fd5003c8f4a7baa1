// Compiled binaries on disk, shared by any number of processes without locks.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "jit/compiler.hpp"

namespace tilewise::jit {

// A file name that changes with everything that can change the binary.
std::string entry_name(const Program& program, std::span<const std::string> flags,
                       std::string_view compiler_release);

// Empty when the entry is missing, damaged, or somewhere that other users can write.
std::optional<Binary> load_entry(const std::filesystem::path& folder, const std::string& name);

// Creates the folder if need be. Throws Error, naming the cause, when nothing could be stored.
void store_entry(const std::filesystem::path& folder, const std::string& name,
                 const Binary& binary);

// From the user's cache, or else compiled, and kept there if that can be done.
Binary cached(const std::string& name, const std::function<Binary()>& compile);

}  // namespace tilewise::jit
