// Descriptors for the tensor memory accelerator (TMA).
#pragma once

#include <array>
#include <cstdint>

namespace tilewise::cuda {

// Dimension 0 is the contiguous one.
struct TensorMapShape {
  const void* address = nullptr;
  int rank = 0;
  std::array<std::uint64_t, 5> sizes = {};
  std::array<std::uint64_t, 4> stride_bytes = {};  // of dimensions 1 and up
  std::array<std::uint32_t, 5> box = {};
  int element_bytes = 2;
};

// Writes 128 bytes, aligned to 64: a tiled map with 128-byte swizzle that reads zeros outside the
// tensor. The caller holds a ContextScope.
void encode_tensor_map(void* map, const TensorMapShape& shape);

}  // namespace tilewise::cuda
