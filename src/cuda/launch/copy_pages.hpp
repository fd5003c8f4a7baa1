#pragma once

#include <span>

#include "core/page_copy.hpp"
#include "cuda/launch/programs.hpp"

namespace tilewise::cuda {

class Kernel;

Entry copy_pages_entry();

// Makes a step's copies on write, in all layers at once.
class PageCopier {
 public:
  // Loads the kernel. Throws Unavailable unless there are kernels for the device.
  explicit PageCopier(int device);

  // Needs the device's ContextScope.
  void run(const core::PoolHalf& keys, const core::PoolHalf& values,
           std::span<const core::PageCopy> copies, void* stream) const;

 private:
  const Kernel* kernel_;
};

}  // namespace tilewise::cuda
