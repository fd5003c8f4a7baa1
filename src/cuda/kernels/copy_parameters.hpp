#pragma once

#include "core/page_copy.hpp"

namespace tilewise::kernels {

// The list travels with the launch, whose parameters may take 4 KiB.
struct CopyParameters {
  static constexpr int kCapacity = 256;
  static constexpr int kThreads = 256;

  core::PoolHalf halves[2];
  core::PageCopy copies[kCapacity];
};

}  // namespace tilewise::kernels
