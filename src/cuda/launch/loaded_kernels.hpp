// The kernels that this process has loaded, each compiled or read from the cache on first use.
#pragma once

#include <functional>
#include <string>

#include "cuda/driver/gpu.hpp"
#include "cuda/launch/programs.hpp"

namespace tilewise::cuda {

const Kernel& loaded_kernel(const Gpu& gpu, const std::string& name, int shared_bytes,
                            const std::function<Entry()>& make_entry);

template <class Description>
const Kernel& loaded_kernel(const Gpu& gpu, const Description& description) {
  return loaded_kernel(gpu, name_of(description), description.shared_bytes(),
                       [&] { return entry_of(description); });
}

// A grid for the kernels that give each row a warp.
unsigned blocks_for_rows(const Gpu& gpu, core::i64 rows);

}  // namespace tilewise::cuda
