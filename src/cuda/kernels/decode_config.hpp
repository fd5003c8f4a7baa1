#pragma once

#include "core/strided.hpp"
#include "cuda/tile/layout.hpp"

namespace tilewise::kernels {

// Everything about the decode kernel that is fixed when it is compiled, its variant aside.
struct DecodeConfig {
  core::Element type = core::Element::BFloat16;
  core::Element page_type = core::Element::BFloat16;
  int head_dim = 0;  // both rounded up to 32 bytes
  int value_dim = 0;
  int warps = 0;
  int tile_columns = 0;  // the keys of a step: 16 or 32
  int stages = 0;
  int granule = 16;
  bool whole_vectors = true;  // in the rows of Q and the output
  bool plain = true;          // no offsets, padding or 64-bit indices
  bool scales_first = false;

  [[nodiscard]] TILEWISE_INLINE constexpr int threads() const { return 32 * warps; }

  [[nodiscard]] TILEWISE_INLINE constexpr int stage_bytes() const {
    const int size = core::size_of(page_type);
    return tile::tile_bytes(tile_columns, head_dim * size / 2) +
           tile::tile_bytes(tile_columns, value_dim * size / 2);
  }

  [[nodiscard]] TILEWISE_INLINE constexpr int shared_bytes(int /*operand_bytes_per_warp*/) const {
    return warps * stages * stage_bytes();
  }
};

}  // namespace tilewise::kernels
