#pragma once

#include "cuda/kernels/forward_shape.hpp"
#include "cuda/kernels/schedule.hpp"
#include "cuda/kernels/sm80/warp_grid.hpp"

namespace tilewise::kernels::sm80 {

// Shared memory holds Q, K, V, the work and then each warp's operands.
struct ForwardConfig : ForwardShape, WarpGrid {
  [[nodiscard]] TILEWISE_INLINE constexpr int score_columns() const { return tile_columns; }

  [[nodiscard]] TILEWISE_INLINE constexpr int k_offset() const {
    return bytes_of(kept_rows(), head_dim);
  }
  [[nodiscard]] TILEWISE_INLINE constexpr int v_offset() const {
    return k_offset() + core::greater(bytes_of(tile_columns, head_dim), warps() * scratch_bytes());
  }
  [[nodiscard]] TILEWISE_INLINE constexpr int work_offset() const {
    return v_offset() + bytes_of(tile_columns, value_dim);
  }
  [[nodiscard]] TILEWISE_INLINE constexpr int operands_offset() const {
    return work_offset() + static_cast<int>(sizeof(Work));
  }
  [[nodiscard]] TILEWISE_INLINE constexpr int shared_bytes(int operand_bytes) const {
    return operands_offset() + warps() * row_tiles * operand_bytes;
  }
};

}  // namespace tilewise::kernels::sm80
