#pragma once

#include "core/strided.hpp"
#include "cuda/tile/layout.hpp"

namespace tilewise::tile {

enum class OperandPath : core::u8 {
  None,     // the part has no operand
  Direct,   // any strides: each element is read from global memory when needed
  Staged,   // contiguous keys: copied to shared memory a tile ahead
  Aligned,  // the same, and every tile of every row starts on 16 bytes
};

// How a dense bias or mask reaches the hooks.
struct OperandConfig {
  OperandPath path = OperandPath::None;
  core::Element type = core::Element::Float32;
  bool one_row = false;  // all rows of a tile are the same, as in a padding mask

  // The padding holds an unaligned row's overhang, and spreads rows over the banks.
  [[nodiscard]] TILEWISE_INLINE constexpr int row_pitch(int keys) const {
    const int bytes = keys * core::size_of(type);
    const int padding = core::size_of(type) >= 4 ? 32 : 16;
    return core::round_up(bytes, 2 * padding) + padding;
  }

  [[nodiscard]] TILEWISE_INLINE constexpr int bytes_per_warp(int keys) const {
    const bool staged = path == OperandPath::Staged || path == OperandPath::Aligned;
    return staged ? row_pitch(keys) * (one_row ? 1 : kWarpRows) : 0;
  }
};

}  // namespace tilewise::tile
