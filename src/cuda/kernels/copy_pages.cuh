// Copies pages on write: a block for the keys or the values of one page in one layer.
#pragma once

#include "cuda/kernels/copy_parameters.hpp"
#include "cuda/tile/layout.hpp"  // every program uses its namespace

namespace tilewise::kernels {

template <class Unit>
TILEWISE_INLINE void copy_units(core::u8* to, const core::u8* from, core::i64 bytes) {
  const core::i64 units = bytes / static_cast<core::i64>(sizeof(Unit));
  for (core::i64 unit = threadIdx.x; unit < units; unit += CopyParameters::kThreads) {
    reinterpret_cast<Unit*>(to)[unit] = reinterpret_cast<const Unit*>(from)[unit];
  }
}

TILEWISE_INLINE void copy_pages(const CopyParameters& parameters) {
  struct alignas(16) Vector {
    core::u32 words[4];
  };
  const core::PoolHalf& half = parameters.halves[blockIdx.x % 2];
  const auto layer = static_cast<int>(blockIdx.x / 2 % half.layers);
  const core::PageCopy& copy = parameters.copies[blockIdx.x / 2 / half.layers];
  core::u8* to = half.page(layer, copy.to);
  const core::u8* from = half.page(layer, copy.from);
  if ((reinterpret_cast<core::u64>(half.data) | half.slot_bytes) % sizeof(Vector) == 0) {
    copy_units<Vector>(to, from, copy.slots * half.slot_bytes);
  } else {
    copy_units<core::u8>(to, from, copy.slots * half.slot_bytes);
  }
}

}  // namespace tilewise::kernels
