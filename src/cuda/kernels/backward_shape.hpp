#pragma once

#include "cuda/kernels/backward_parameters.hpp"
#include "cuda/tile/layout.hpp"

namespace tilewise::kernels {

// One pass of a backward kernel of either schedule. A block keeps some rows of two tensors and
// streams the columns of the other two past them. The two ways round are the same computation:
//
//                    rows   row values   columns   column values   row gradient
//   query-major      Q      dO           K         V               dQ
//   key-major        K      V            Q         dO              dK
//
//   P  = the weights, rebuilt from rows * columns^T      dV           += P * column values
//   dP = row values * column values^T                    row gradient += dS * columns
//   dS = P * (dP - delta)                                dQ           += dS^T * rows
struct BackwardShape {
  static constexpr int kFloatBytes = sizeof(float);

  core::Element type = core::Element::BFloat16;
  int head_dim = 0;  // both rounded up as the schedule needs
  int value_dim = 0;
  bool key_major = false;
  bool differentiates = false;  // it computes dS, which all gradients but dV need
  bool writes_rows = false;
  bool writes_dv = false;  // key-major only
  bool adds_dq = false;    // key-major only: its share of dQ goes to FP32 sums in the workspace
  int tile_columns = 0;
  int granule = tile::kByTma;
  bool stores_vectors = true;
  bool scales_first = false;
  bool full_precision = false;
  bool listed = false;         // it walks TileLists
  bool writes_shares = false;  // of dK and dV, in FP32: an item does only a part of their sums

  [[nodiscard]] TILEWISE_INLINE constexpr Side side() const {
    return key_major ? Side::Keys : Side::Queries;
  }

  [[nodiscard]] TILEWISE_INLINE constexpr int bytes_of(int rows, int columns) const {
    return tile::tile_bytes(rows, columns, core::size_of(type));
  }

  // Of the arrays that come with a tile of columns.
  [[nodiscard]] TILEWISE_INLINE constexpr int array_bytes() const {
    return key_major ? kQueryArrays * tile_columns * kFloatBytes : 0;
  }

  // How many columns of gradients a row adds up.
  [[nodiscard]] TILEWISE_INLINE constexpr int summed_columns() const {
    return (writes_rows ? head_dim : 0) + (writes_dv ? value_dim : 0);
  }

  // The multiply-adds of all its products, for one score.
  [[nodiscard]] TILEWISE_INLINE constexpr int depth() const {
    return head_dim + (differentiates ? value_dim : 0) + summed_columns() +
           (adds_dq ? head_dim : 0);
  }
};

}  // namespace tilewise::kernels
