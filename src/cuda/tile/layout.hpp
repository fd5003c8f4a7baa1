// Where elements lie in shared memory and in registers. Plain arithmetic, tested on the host.
#pragma once

#include "core/base.hpp"

namespace tilewise::tile {

inline constexpr int kWarpRows = 16;
inline constexpr int kWarpgroupRows = 64;

// A loader's granule is the bytes that one of its copies moves, or this.
inline constexpr int kByTma = 0;

// A tile is a run of panels, each 128 bytes wide and all rows high.
inline constexpr int kPanelColumns = 64;  // of 16 bits
inline constexpr int kPanelRowBytes = 128;

// Each step of a product sums over this much of a row.
inline constexpr int kStepBytes = 32;

TILEWISE_INLINE constexpr int tile_bytes(int rows, int columns, int element_bytes = 2) {
  return core::ceil_div(columns * element_bytes, kPanelRowBytes) * rows * kPanelRowBytes;
}

// A warp's rows of one panel.
inline constexpr int kWarpPanelBytes = kWarpRows * kPanelRowBytes;

// The 128-byte swizzle of TMA and wgmma: a row's 16-byte units are permuted by the row's index.
TILEWISE_INLINE constexpr core::u32 swizzled_offset(core::u32 rows, core::u32 row, core::u32 byte) {
  const core::u32 panel_row = byte / kPanelRowBytes * rows + row;
  return panel_row * kPanelRowBytes + ((byte % kPanelRowBytes) ^ (row % 8 * 16));
}

// In a product's result, a quad of lanes shares two rows, eight apart. A lane's elements of one
// row are pairs of neighbouring columns, one pair in every eight columns.
TILEWISE_INLINE constexpr int fragment_row(int lane, int half) { return lane / 4 + 8 * half; }

TILEWISE_INLINE constexpr int fragment_column(int lane, int element) {
  return element / 2 * 8 + lane % 4 * 2 + element % 2;
}

TILEWISE_INLINE constexpr int fragment_register(int half, int element) {
  return element / 2 * 4 + half * 2 + element % 2;
}

// How many of a lane's elements in one row lie left of `column`, which may be outside the tile.
TILEWISE_INLINE constexpr int elements_before(int lane, int column, int columns) {
  const auto reach = static_cast<core::u32>(core::clamped(column - lane % 4 * 2, 0, columns));
  return static_cast<int>(reach / 8 * 2 + core::lesser(reach % 8, 2U));
}

}  // namespace tilewise::tile
