#pragma once

#include "cuda/tile/layout.hpp"

namespace tilewise::kernels::sm80 {

// How the warps of a block share its tile of rows.
struct WarpGrid {
  int row_tiles = 1;  // of 16 rows, in each warp
  int groups = 4;     // of warps that have the same rows
  int parts = 1;      // warps in a group; each adds up a stretch of the result's columns
  bool rows_stay_global = false;  // FP32 only: they would not fit in shared memory

  [[nodiscard]] TILEWISE_INLINE constexpr int warps() const { return groups * parts; }
  [[nodiscard]] TILEWISE_INLINE constexpr int threads() const { return 32 * warps(); }
  [[nodiscard]] TILEWISE_INLINE constexpr int warp_rows() const {
    return row_tiles * tile::kWarpRows;
  }
  [[nodiscard]] TILEWISE_INLINE constexpr int tile_rows() const { return groups * warp_rows(); }
  [[nodiscard]] TILEWISE_INLINE constexpr int kept_rows() const {
    return rows_stay_global ? 0 : tile_rows();
  }
  // For one warp's stores. It lies over tiles that are no longer needed.
  [[nodiscard]] TILEWISE_INLINE static constexpr int scratch_bytes() { return 512; }
};

}  // namespace tilewise::kernels::sm80
