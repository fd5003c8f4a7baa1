#pragma once

#include "cuda/kernels/backward_shape.hpp"
#include "cuda/kernels/schedule.hpp"
#include "cuda/kernels/sm80/warp_grid.hpp"

namespace tilewise::kernels::sm80 {

struct BackwardWork : Work {
  core::i64 first_query_tile = 0;
  // Of the sequence and the first head.
  const void* columns = nullptr;
  const void* column_values = nullptr;
};

// Shared memory holds the rows, their values, each stage's columns and values, P, dS, each stage's
// arrays, the work, and each scoring warp's operands.
struct BackwardConfig : BackwardShape, WarpGrid {
  int score_parts = 1;  // of a group's warps, how many share the columns of a tile of scores
  int stages = 2;

  [[nodiscard]] TILEWISE_INLINE constexpr int score_columns() const {
    return tile_columns / score_parts;
  }

  // A warp that has all the columns of its rows keeps P and dS in registers.
  [[nodiscard]] TILEWISE_INLINE constexpr bool shares_weights() const {
    return writes_dv && parts > 1;
  }
  [[nodiscard]] TILEWISE_INLINE constexpr bool shares_gradients() const {
    return adds_dq || (writes_rows && parts > 1);
  }

  [[nodiscard]] TILEWISE_INLINE constexpr int row_values_offset() const {
    return bytes_of(kept_rows(), head_dim);
  }
  [[nodiscard]] TILEWISE_INLINE constexpr int columns_offset() const {
    return row_values_offset() + (differentiates ? bytes_of(kept_rows(), value_dim) : 0);
  }
  [[nodiscard]] TILEWISE_INLINE constexpr int column_values_offset() const {
    return columns_offset() + stages * bytes_of(tile_columns, head_dim);
  }
  [[nodiscard]] TILEWISE_INLINE constexpr int weights_offset() const {
    return column_values_offset() + stages * bytes_of(tile_columns, value_dim);
  }
  [[nodiscard]] TILEWISE_INLINE constexpr int gradients_offset() const {
    return weights_offset() + (shares_weights() ? bytes_of(tile_rows(), tile_columns) : 0);
  }
  [[nodiscard]] TILEWISE_INLINE constexpr int arrays_offset() const {
    return gradients_offset() + (shares_gradients() ? bytes_of(tile_rows(), tile_columns) : 0);
  }
  [[nodiscard]] TILEWISE_INLINE constexpr int work_offset() const {
    return arrays_offset() + stages * array_bytes();
  }
  [[nodiscard]] TILEWISE_INLINE constexpr int operands_offset() const {
    return work_offset() + static_cast<int>(sizeof(BackwardWork));
  }
  [[nodiscard]] TILEWISE_INLINE constexpr int shared_bytes(int operand_bytes) const {
    return operands_offset() + groups * score_parts * row_tiles * operand_bytes;
  }
};

}  // namespace tilewise::kernels::sm80
