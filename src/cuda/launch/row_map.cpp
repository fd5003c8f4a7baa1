#include "cuda/launch/row_map.hpp"

#include <bit>
#include <cstdint>
#include <numeric>

#include "cuda/tile/layout.hpp"
#include "cuda/tile/row_map_place.hpp"

namespace tilewise::cuda {
namespace {

bool tma_can_address(const core::Strided& tensor, int rows) {
  constexpr core::i64 kStrideLimit = core::i64{1} << 39;
  const bool rows_advance = tensor.row_stride > 0 && tensor.row_stride < kStrideLimit;
  return row_alignment(tensor) == 16 && (rows == 1 || (rows > 1 && rows_advance));
}

}  // namespace

int row_alignment(const core::Strided& tensor) {
  const int element = core::size_of(tensor.type);
  if (tensor.column_stride != 1) {
    return element;
  }
  const auto strides = static_cast<std::uintptr_t>(
      (tensor.batch_stride | tensor.head_stride | tensor.row_stride) * element);
  return 1 << std::countr_zero(reinterpret_cast<std::uintptr_t>(tensor.data) | strides | 16U);
}

bool has_whole_vectors(const core::Strided& tensor, int columns) {
  return row_alignment(tensor) == 16 && columns * core::size_of(tensor.type) % 16 == 0;
}

bool tma_can_store(const core::Strided& tensor, int rows, int columns) {
  return has_whole_vectors(tensor, columns) && tma_can_address(tensor, rows);
}

int granule_for(std::initializer_list<TensorRows> tensors, bool gathers) {
  int granule = 16;
  for (const auto& [tensor, rows, columns] : tensors) {
    gathers = gathers || !tma_can_address(tensor, rows);
    const int size = core::size_of(tensor.type);
    const int whole = std::gcd(row_alignment(tensor), columns * size);
    granule = core::lesser(granule, whole < 4 ? size : whole);
  }
  return gathers ? granule : tile::kByTma;
}

int kv_granule_for(const core::AttentionProblem& problem, int rows, bool gathers) {
  return granule_for({{problem.k, rows, problem.head_dim}, {problem.v, rows, problem.value_dim}},
                     gathers);
}

TensorMapShape describe_rows(const core::Strided& tensor, int columns, int tile_rows) {
  using Place = tile::RowMapPlace;
  const int size = core::size_of(tensor.type);
  return {.address = tensor.data,
          .rank = 4,
          .sizes = {static_cast<std::uint64_t>(columns), static_cast<std::uint64_t>(tile_rows),
                    Place::kSteps, Place::kSteps},
          .stride_bytes = {static_cast<std::uint64_t>(size * Place::row_stride(tensor, size)),
                           1ULL << Place::kFineShift, 1ULL << Place::kCoarseShift},
          .box = {static_cast<std::uint32_t>(tile::kPanelRowBytes / size),
                  static_cast<std::uint32_t>(tile_rows), 1, 1},
          .element_bytes = size};
}

}  // namespace tilewise::cuda
