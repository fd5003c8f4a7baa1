#pragma once

#include "cuda/kernels/backward_shape.hpp"
#include "cuda/kernels/sm90/limits.hpp"

namespace tilewise::kernels::sm90 {

struct BackwardConfig : BackwardShape {
  static constexpr int kWarpgroups = 2;
  static constexpr int kWarps = 4 * kWarpgroups;
  static constexpr int kRows = kWarpgroups * tile::kWarpgroupRows;

  int row_stages = 1;
  int row_value_stages = 1;
  int column_stages = 2;
  int column_value_stages = 1;

  [[nodiscard]] TILEWISE_INLINE static constexpr int threads() { return 128 * (kWarpgroups + 1); }
  [[nodiscard]] TILEWISE_INLINE static constexpr int tile_rows() { return kRows; }
  [[nodiscard]] TILEWISE_INLINE constexpr int score_columns() const { return tile_columns; }

  [[nodiscard]] TILEWISE_INLINE constexpr int tile_bytes() const {
    return row_stages * tile::tile_bytes(kRows, head_dim) +
           (differentiates ? row_value_stages * tile::tile_bytes(kRows, value_dim) : 0) +
           column_stages * tile::tile_bytes(tile_columns, head_dim) +
           column_value_stages * tile::tile_bytes(tile_columns, value_dim) +
           (adds_dq ? tile::tile_bytes(kRows, tile_columns) : 0);
  }

  [[nodiscard]] TILEWISE_INLINE constexpr int small_bytes() const {
    return column_stages * array_bytes() + kBookkeepingBytes;
  }

  // For one warp's stores. The widest tiles leave room for less, or none.
  [[nodiscard]] TILEWISE_INLINE constexpr int scratch_bytes() const {
    const int spare = (kSharedMemoryBytes - tile_bytes() - small_bytes()) / kWarps;
    return adds_dq        ? QueryTiles::kSliceFloats * kFloatBytes
           : spare >= 512 ? 512
           : spare >= 256 ? 256
                          : 0;
  }

  [[nodiscard]] TILEWISE_INLINE constexpr int shared_bytes(int operand_bytes_per_warp) const {
    return tile_bytes() + kWarps * (scratch_bytes() + operand_bytes_per_warp) + small_bytes();
  }
};

}  // namespace tilewise::kernels::sm90
