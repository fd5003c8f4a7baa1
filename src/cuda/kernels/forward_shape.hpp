#pragma once

#include "core/strided.hpp"
#include "cuda/tile/layout.hpp"

namespace tilewise::kernels {

enum class OutputPath : core::u8 {
  Vectors,   // rows are contiguous, and start and end on 16 bytes
  Elements,  // any strides
  Splits,    // to the workspace, in FP32
};

// What is fixed about a forward kernel of either schedule when it is compiled.
struct ForwardShape {
  core::Element type = core::Element::BFloat16;
  core::Element kv_type = core::Element::BFloat16;
  core::Element out_type = core::Element::BFloat16;
  int head_dim = 0;  // both rounded up as the schedule needs
  int value_dim = 0;
  int tile_columns = 0;  // keys
  int q_granule = tile::kByTma;
  int kv_granule = tile::kByTma;
  OutputPath output = OutputPath::Vectors;
  bool packs_heads = false;
  bool scales_first = false;  // the scale is not folded into exp2
  bool full_precision = false;
  bool paged = false;
  bool takes_tiles = true;
  bool takes_shares = false;
  bool listed = false;  // it walks TileLists

  [[nodiscard]] TILEWISE_INLINE constexpr int bytes_of(int rows, int columns) const {
    return tile::tile_bytes(rows, columns, core::size_of(type));
  }
};

}  // namespace tilewise::kernels
