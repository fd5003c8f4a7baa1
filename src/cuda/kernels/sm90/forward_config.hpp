#pragma once

#include "cuda/kernels/forward_shape.hpp"
#include "cuda/kernels/sm90/limits.hpp"

namespace tilewise::kernels::sm90 {

struct ForwardConfig : ForwardShape {
  int warpgroups = 0;  // of consumers; each takes 64 rows
  int stages = 0;
  int piece_rows = 0;     // that one TMA copy takes from a page
  int chunk_columns = 0;  // FP8 only: of V in one product
  bool q_in_registers = false;
  bool takes_turns = false;
  int staged_panels = 0;  // of each warp's output, which TMA stores

  static constexpr int kTransposedStages = 2;

  [[nodiscard]] TILEWISE_INLINE constexpr bool is_float8() const {
    return type == core::Element::Float8E4M3;
  }
  [[nodiscard]] TILEWISE_INLINE constexpr bool may_start_early() const { return !paged && !listed; }
  [[nodiscard]] TILEWISE_INLINE constexpr int score_columns() const { return tile_columns; }
  [[nodiscard]] TILEWISE_INLINE constexpr int tile_rows() const {
    return warpgroups * tile::kWarpgroupRows;
  }
  // See Schedule. Two warpgroups would meet as many tiles of keys either way.
  [[nodiscard]] TILEWISE_INLINE constexpr int unit_rows() const {
    return warpgroups == 3 && !listed && !is_float8() ? tile::kWarpgroupRows : 0;
  }
  [[nodiscard]] TILEWISE_INLINE constexpr int consumer_warps() const { return 4 * warpgroups; }
  // A gather takes long enough to be worth the producers' spare warp, unless that transposes V.
  [[nodiscard]] TILEWISE_INLINE constexpr int query_loaders() const {
    return q_granule != tile::kByTma && warpgroups > 1 && !is_float8() ? 2 : 1;
  }
  // Warps that transpose FP8 values. Beside three warpgroups, loaders have no registers to spare.
  [[nodiscard]] TILEWISE_INLINE constexpr int transposers() const {
    return warpgroups == 3 ? 2 : 4;
  }
  [[nodiscard]] TILEWISE_INLINE constexpr int threads() const { return 128 * (warpgroups + 1); }

  [[nodiscard]] TILEWISE_INLINE constexpr int tile_bytes() const {
    return bytes_of(tile_rows(), head_dim) +
           stages * (bytes_of(tile_columns, head_dim) + bytes_of(tile_columns, value_dim)) +
           (is_float8() ? kTransposedStages * bytes_of(value_dim, tile_columns) : 0);
  }

  // For one warp's output. The widest tiles leave room only for the smaller size.
  [[nodiscard]] TILEWISE_INLINE constexpr int scratch_bytes() const {
    const bool roomy =
        tile_bytes() + 512 * consumer_warps() + kBookkeepingBytes <= kSharedMemoryBytes;
    return staged_panels > 0 ? staged_panels * tile::kWarpPanelBytes : roomy ? 512 : 256;
  }

  [[nodiscard]] TILEWISE_INLINE constexpr int shared_bytes(int operand_bytes_per_warp) const {
    const int per_warp = scratch_bytes() + operand_bytes_per_warp;
    return core::round_up(tile_bytes() + per_warp * consumer_warps() + kBookkeepingBytes, 1024);
  }
};

}  // namespace tilewise::kernels::sm90
