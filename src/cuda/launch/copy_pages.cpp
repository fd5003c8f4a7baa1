#include "cuda/launch/copy_pages.hpp"

#include <algorithm>

#include "cuda/kernels/copy_parameters.hpp"
#include "cuda/launch/devices.hpp"
#include "cuda/launch/loaded_kernels.hpp"

namespace tilewise::cuda {

using kernels::CopyParameters;

Entry copy_pages_entry() {
  return {"tilewise_copy_pages", "copy_pages.cuh",       CopyParameters::kThreads,
          "CopyParameters",      sizeof(CopyParameters), "copy_pages"};
}

PageCopier::PageCopier(int device)
    : kernel_(&loaded_kernel(supported_gpu(device), copy_pages_entry())) {}

void PageCopier::run(const core::PoolHalf& keys, const core::PoolHalf& values,
                     std::span<const core::PageCopy> copies, void* stream) const {
  while (!copies.empty()) {
    const auto count = std::min<std::size_t>(copies.size(), CopyParameters::kCapacity);
    CopyParameters parameters = {{keys, values}, {}};
    std::ranges::copy(copies.first(count), std::begin(parameters.copies));
    const auto blocks = static_cast<unsigned>(2 * count * keys.layers);
    kernel_->launch({blocks, CopyParameters::kThreads, stream}, &parameters);
    copies = copies.subspan(count);
  }
}

}  // namespace tilewise::cuda
