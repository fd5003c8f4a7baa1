#pragma once

#include <initializer_list>

#include "core/strided.hpp"
#include "cuda/driver/tensor_map.hpp"

namespace tilewise::cuda {

struct RowCounts {
  int batches;
  int heads;
  int rows;
  int columns;
};

// The largest power of two, up to 16 bytes, to which every row of the tensor is aligned; the size
// of one element when its rows are not contiguous.
int row_alignment(const core::Strided& tensor);

// Whether each row is a whole number of aligned 16-byte vectors.
bool has_whole_vectors(const core::Strided& tensor, int columns);

struct TensorRows {
  core::Strided tensor;
  int rows;
};

// The granule of one loader for all these tensors: tile::kByTma if possible, unless it must gather.
int granule_for(std::initializer_list<TensorRows> tensors, bool gathers);

// A map whose tiles can be cut off after any row, with zeros for the rest.
//
// Rows are addressed by two dimensions of the same stride, from a base one tile before the tensor.
// The inner one is exactly one tile long. A load of `count` rows from `first` starts at
// (tile_rows - count, first + count): that is row `first`, and `count` rows later it leaves the
// inner dimension, so TMA fills in zeros. Nothing before `first` is ever touched.
TensorMapShape describe_rows(const core::Strided& tensor, const RowCounts& counts, int tile_rows);

}  // namespace tilewise::cuda
