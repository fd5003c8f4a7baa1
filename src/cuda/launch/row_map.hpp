#pragma once

#include <initializer_list>

#include "core/problem.hpp"
#include "cuda/driver/tensor_map.hpp"

namespace tilewise::cuda {

// The largest power of two, up to 16 bytes, to which every row of the tensor is aligned; the size
// of one element when its rows are not contiguous.
int row_alignment(const core::Strided& tensor);

// Whether each row is a whole number of aligned 16-byte vectors.
bool has_whole_vectors(const core::Strided& tensor, int columns);

bool tma_can_store(const core::Strided& tensor, int rows, int columns);

struct TensorRows {
  core::Strided tensor;
  int rows;
  int columns;
};

// The granule of one loader for all these tensors: tile::kByTma if possible, unless it must gather.
int granule_for(std::initializer_list<TensorRows> tensors, bool gathers);

int kv_granule_for(const core::AttentionProblem& problem, int rows, bool gathers);

// The map that tile::RowMapPlace addresses.
TensorMapShape describe_rows(const core::Strided& tensor, int columns, int tile_rows);

}  // namespace tilewise::cuda
