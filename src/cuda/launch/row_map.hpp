#pragma once

#include <initializer_list>

#include "core/strided.hpp"
#include "cuda/driver/tensor_map.hpp"

namespace tilewise::cuda {

// The largest power of two, up to 16 bytes, to which every row of the tensor is aligned; the size
// of one element when its rows are not contiguous.
int row_alignment(const core::Strided& tensor);

// Whether each row is a whole number of aligned 16-byte vectors.
bool has_whole_vectors(const core::Strided& tensor, int columns);

// The widest copies with which a gather can load all these tensors.
int gather_granule(std::initializer_list<core::Strided> tensors);

struct TensorRows {
  core::Strided tensor;
  int rows;
};

// The granule of one loader for all these tensors: tile::kByTma if possible, unless it must gather.
int granule_for(std::initializer_list<TensorRows> tensors, bool gathers);

// The map that tile::RowMapPlace addresses.
TensorMapShape describe_rows(const core::Strided& tensor, int columns, int tile_rows);

}  // namespace tilewise::cuda
