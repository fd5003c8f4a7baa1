#pragma once

#include "core/strided.hpp"
#include "cuda/tile/layout.hpp"

namespace tilewise::kernels {

// Everything about the decode kernel that is fixed when it is compiled, its variant aside.
struct DecodeConfig {
  core::Element type = core::Element::BFloat16;  // of the output
  core::Element query_type = core::Element::BFloat16;
  core::Element page_type = core::Element::BFloat16;
  int head_dim = 0;  // both are one warp's, and rounded up to 32 bytes
  int value_dim = 0;
  int warps = 0;
  int tile_columns = 0;  // the keys of a step: 16 or 32
  int stages = 0;
  int granule = 16;
  bool whole_vectors = true;  // in the rows of Q and the output
  bool plain = true;          // no offsets, padding or 64-bit indices
  bool scales_first = false;
  bool is_crew = false;    // the block is one worker, whose warps share the columns of wide heads
  bool is_latent = false;  // a warp's columns of V are its first ones of K
  int least_shared_bytes = 0;

  [[nodiscard]] TILEWISE_INLINE constexpr int threads() const { return 32 * warps; }
  [[nodiscard]] TILEWISE_INLINE constexpr int crew() const { return is_crew ? warps : 1; }
  [[nodiscard]] TILEWISE_INLINE constexpr int score_columns() const { return tile_columns; }

  [[nodiscard]] TILEWISE_INLINE constexpr int stage_bytes() const {
    const int size = core::size_of(page_type);
    return tile::tile_bytes(tile_columns, head_dim, size) +
           (is_latent ? 0 : tile::tile_bytes(tile_columns, value_dim, size));
  }

  // A step's partial scores, for each warp of a crew.
  [[nodiscard]] TILEWISE_INLINE constexpr int exchange_bytes() const {
    return is_crew ? warps * tile::kWarpRows * tile_columns * 4 : 0;
  }

  [[nodiscard]] TILEWISE_INLINE constexpr int shared_bytes(int /*operand_bytes_per_warp*/) const {
    return core::greater(warps * stages * stage_bytes() + exchange_bytes(), least_shared_bytes);
  }
};

}  // namespace tilewise::kernels
