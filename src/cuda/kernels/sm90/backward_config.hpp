#pragma once

#include "cuda/kernels/backward_shape.hpp"
#include "cuda/kernels/sm90/limits.hpp"

namespace tilewise::kernels::sm90 {

struct BackwardConfig : BackwardShape {
  static constexpr int kWarpgroups = 2;
  static constexpr int kWarps = 4 * kWarpgroups;

  int row_stages = 1;
  int row_value_stages = 1;
  int column_stages = 2;
  int column_value_stages = 1;
  int held_columns = 0;     // of the rows and of their values, which stay in registers
  bool is_paired = false;   // the warpgroups have the same keys: one sums dV, and the other dK
  bool is_ordered = false;  // keys add to dQ's sums from the first to the last
  bool stores_with_tma = false;
  int staged_panels = 0;  // of each warp's results, in a pass without a writer

  // Two paired blocks take an item, and a third warpgroup in each adds up dQ.
  [[nodiscard]] TILEWISE_INLINE constexpr bool has_twins() const { return is_paired && adds_dq; }
  // Otherwise a producer warp does.
  [[nodiscard]] TILEWISE_INLINE constexpr bool has_writer() const { return !is_paired && adds_dq; }

  [[nodiscard]] TILEWISE_INLINE constexpr int threads() const {
    return 128 * (kWarpgroups + 1 + int{has_twins()});
  }
  [[nodiscard]] TILEWISE_INLINE constexpr int producer_registers() const {
    return granule == tile::kByTma ? 24 : 40;
  }
  [[nodiscard]] TILEWISE_INLINE constexpr int row_value_tiles() const {
    return is_paired ? 1 : kWarpgroups;
  }
  [[nodiscard]] TILEWISE_INLINE constexpr int row_tiles() const {
    return row_value_tiles() + int{has_twins()};
  }
  [[nodiscard]] TILEWISE_INLINE constexpr int tile_rows() const {
    return row_tiles() * tile::kWarpgroupRows;
  }
  [[nodiscard]] TILEWISE_INLINE constexpr int score_columns() const { return tile_columns; }

  [[nodiscard]] TILEWISE_INLINE constexpr bool finishes_dq() const {
    return is_ordered && stores_with_tma;
  }
  // Beside dQ, dK leaves through K's buffer and dV through the scratch.
  [[nodiscard]] TILEWISE_INLINE constexpr bool stages_rows() const {
    return has_writer() && stores_with_tma && !writes_shares &&
           value_dim <= 2 * tile::kPanelColumns;
  }
  [[nodiscard]] TILEWISE_INLINE constexpr bool stores_rows_with_tma() const {
    return stages_rows() || staged_panels > 0;
  }

  // A tile's dQ is cut in two across its queries, if there are 128, or else after a panel.
  [[nodiscard]] TILEWISE_INLINE constexpr bool cuts_queries() const {
    return tile_columns == 2 * tile::kWarpgroupRows;
  }
  [[nodiscard]] TILEWISE_INLINE constexpr int dq_columns(int group) const {
    const int left = head_dim - (cuts_queries() ? 0 : group * tile::kPanelColumns);
    return has_writer() ? core::lesser(left, tile::kPanelColumns) : 0;
  }

  [[nodiscard]] TILEWISE_INLINE constexpr BackwardConfig summing_only(bool dv) const {
    BackwardConfig half = *this;
    half.writes_dv = dv;
    half.writes_rows = !dv;
    return half;
  }

  // What the warpgroups hand each other: a pair's weights, and dS on its way to dQ.
  [[nodiscard]] TILEWISE_INLINE constexpr int weight_bytes() const {
    return is_paired ? tile::kWarpgroupRows * tile_columns * kFloatBytes : 0;
  }
  [[nodiscard]] TILEWISE_INLINE constexpr int exchange_bytes() const {
    const int gradient_tiles = has_twins() ? 3 : adds_dq ? kWarpgroups : 0;
    return weight_bytes() + gradient_tiles * tile::tile_bytes(tile::kWarpgroupRows, tile_columns);
  }

  [[nodiscard]] TILEWISE_INLINE constexpr int tile_bytes() const {
    return row_stages * tile::tile_bytes(tile_rows(), head_dim) +
           (differentiates ? row_value_stages * row_value_tiles() : 0) *
               tile::tile_bytes(tile::kWarpgroupRows, value_dim) +
           column_stages * tile::tile_bytes(tile_columns, head_dim) +
           column_value_stages * tile::tile_bytes(tile_columns, value_dim) + exchange_bytes();
  }

  [[nodiscard]] TILEWISE_INLINE constexpr int small_bytes() const {
    return column_stages * array_bytes() + kBookkeepingBytes;
  }

  // For one warp's stores. The widest tiles leave room for less, or none.
  [[nodiscard]] TILEWISE_INLINE constexpr int scratch_bytes() const {
    const int spare = (kSharedMemoryBytes - tile_bytes() - small_bytes()) / kWarps;
    return has_writer()        ? QueryTiles::kSliceFloats * kFloatBytes
           : has_twins()       ? tile::kWarpPanelBytes
           : staged_panels > 0 ? staged_panels * tile::kWarpPanelBytes
           : spare >= 512      ? 512
           : spare >= 256      ? 256
                               : 0;
  }

  [[nodiscard]] TILEWISE_INLINE constexpr int shared_bytes(int operand_bytes_per_warp) const {
    return tile_bytes() + kWarps * (scratch_bytes() + operand_bytes_per_warp) + small_bytes();
  }
};

}  // namespace tilewise::kernels::sm90
