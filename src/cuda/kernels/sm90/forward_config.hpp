#pragma once

#include "core/strided.hpp"
#include "cuda/kernels/sm90/limits.hpp"
#include "cuda/tile/layout.hpp"

namespace tilewise::kernels::sm90 {

enum class OutputPath : core::u8 {
  Vectors,   // rows are contiguous, and start and end on 16 bytes
  Elements,  // any strides
  Splits,    // to the workspace, in FP32
};

// Everything about the forward kernel that is fixed when it is compiled, its variant aside.
struct ForwardConfig {
  core::Element type = core::Element::BFloat16;
  int head_dim = 0;  // both rounded up to 16
  int value_dim = 0;
  int warpgroups = 0;    // of consumers; each takes 64 rows
  int tile_columns = 0;  // keys
  int stages = 0;
  int q_granule = tile::kByTma;
  int kv_granule = tile::kByTma;
  OutputPath output = OutputPath::Vectors;
  bool packs_heads = false;
  bool scales_first = false;  // the scale cannot be folded into exp2, as it is not a usual one
  bool q_in_registers = false;
  bool takes_turns = false;
  bool skips_rescale = false;
  bool paged = false;
  core::Element page_type = core::Element::BFloat16;
  int piece_rows = 0;  // that one TMA copy takes from a page
  bool takes_tiles = true;
  bool takes_shares = false;

  [[nodiscard]] TILEWISE_INLINE constexpr int tile_rows() const {
    return warpgroups * tile::kWarpgroupRows;
  }
  [[nodiscard]] TILEWISE_INLINE constexpr int consumer_warps() const { return 4 * warpgroups; }
  // A gather takes long enough to be worth the producers' spare warp.
  [[nodiscard]] TILEWISE_INLINE constexpr int query_loaders() const {
    return q_granule != tile::kByTma && warpgroups > 1 ? 2 : 1;
  }
  [[nodiscard]] TILEWISE_INLINE constexpr int threads() const { return 128 * (warpgroups + 1); }

  [[nodiscard]] TILEWISE_INLINE constexpr int tile_bytes() const {
    return tile::tile_bytes(tile_rows(), head_dim) +
           stages * (tile::tile_bytes(tile_columns, head_dim) +
                     tile::tile_bytes(tile_columns, value_dim));
  }

  // For one warp's output. The widest tiles leave room only for the smaller size.
  [[nodiscard]] TILEWISE_INLINE constexpr int scratch_bytes() const {
    const bool roomy =
        tile_bytes() + 512 * consumer_warps() + kBookkeepingBytes <= kSharedMemoryBytes;
    return roomy ? 512 : 256;
  }

  [[nodiscard]] TILEWISE_INLINE constexpr int shared_bytes(int operand_bytes_per_warp) const {
    const int per_warp = scratch_bytes() + operand_bytes_per_warp;
    return core::round_up(tile_bytes() + per_warp * consumer_warps() + kBookkeepingBytes, 1024);
  }
};

}  // namespace tilewise::kernels::sm90
