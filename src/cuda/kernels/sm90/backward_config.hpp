#pragma once

#include "cuda/kernels/backward_parameters.hpp"
#include "cuda/kernels/sm90/limits.hpp"
#include "cuda/tile/layout.hpp"

namespace tilewise::kernels::sm90 {

// One pass of the backward kernel. A block keeps 128 rows of two tensors and streams the columns
// of the other two past them. The two ways round are the same computation:
//
//                    rows   row values   columns   column values   row gradient
//   query-major      Q      dO           K         V               dQ
//   key-major        K      V            Q         dO              dK
struct BackwardConfig {
  static constexpr int kWarpgroups = 2;
  static constexpr int kWarps = 4 * kWarpgroups;
  static constexpr int kRows = kWarpgroups * tile::kWarpgroupRows;
  static constexpr int kThreads = 128 * (kWarpgroups + 1);
  static constexpr int kFloatBytes = sizeof(float);

  core::Element type = core::Element::BFloat16;
  int head_dim = 0;  // both rounded up to 16
  int value_dim = 0;
  bool key_major = false;
  bool differentiates = false;  // it computes dS, which all gradients but dV need
  bool writes_rows = false;
  bool writes_dv = false;  // key-major only
  bool adds_dq = false;    // key-major only: its share of dQ goes to FP32 sums in the workspace
  int tile_columns = 0;
  int row_stages = 1;
  int row_value_stages = 1;
  int column_stages = 2;
  int column_value_stages = 1;
  int granule = tile::kByTma;
  bool stores_vectors = true;
  bool scales_first = false;

  [[nodiscard]] TILEWISE_INLINE constexpr int tile_bytes() const {
    return row_stages * tile::tile_bytes(kRows, head_dim) +
           (differentiates ? row_value_stages * tile::tile_bytes(kRows, value_dim) : 0) +
           column_stages * tile::tile_bytes(tile_columns, head_dim) +
           column_value_stages * tile::tile_bytes(tile_columns, value_dim) +
           (adds_dq ? tile::tile_bytes(kRows, tile_columns) : 0);
  }

  [[nodiscard]] TILEWISE_INLINE constexpr int small_bytes() const {
    return (key_major ? column_stages * kQueryArrays * tile_columns * kFloatBytes : 0) +
           kBookkeepingBytes;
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
