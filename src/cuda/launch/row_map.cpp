#include "cuda/launch/row_map.hpp"

#include <bit>
#include <cstdint>

#include "cuda/tile/layout.hpp"

namespace tilewise::cuda {
namespace {

bool tma_can_address(const core::Strided& tensor, int rows) {
  const auto fits = [](core::i64 stride, int bits) { return stride >= 0 && stride >> bits == 0; };
  // The smaller limit for rows keeps the map's base, one tile back, above address 0.
  return row_alignment(tensor) == 16 && fits(tensor.batch_stride, 39) &&
         fits(tensor.head_stride, 39) && fits(tensor.row_stride, 24) &&
         (rows == 1 || (rows > 1 && tensor.row_stride != 0));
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
  return row_alignment(tensor) == 16 && columns % 8 == 0;
}

int granule_for(std::initializer_list<TensorRows> tensors, bool gathers) {
  int granule = 16;
  for (const auto& [tensor, rows] : tensors) {
    gathers = gathers || !tma_can_address(tensor, rows);
    granule = core::lesser(granule, row_alignment(tensor));
  }
  return gathers ? granule : tile::kByTma;
}

TensorMapShape describe_rows(const core::Strided& tensor, const RowCounts& counts, int tile_rows) {
  const auto bytes = [](core::i64 stride) -> std::uint64_t { return stride == 0 ? 16 : 2 * stride; };
  const auto size = [](int count, core::i64 stride) -> std::uint64_t {
    return stride == 0 ? 1 : count;
  };
  const std::uint64_t row_bytes = bytes(tensor.row_stride);
  const std::uintptr_t base = reinterpret_cast<std::uintptr_t>(tensor.data) - tile_rows * row_bytes;
  return {.address = std::bit_cast<const void*>(base),
          .rank = 5,
          .sizes = {static_cast<std::uint64_t>(counts.columns), static_cast<std::uint64_t>(tile_rows),
                    static_cast<std::uint64_t>(counts.rows) + 1,
                    size(counts.heads, tensor.head_stride), size(counts.batches, tensor.batch_stride)},
          .stride_bytes = {row_bytes, row_bytes, bytes(tensor.head_stride), bytes(tensor.batch_stride)},
          .box = {tile::kPanelColumns, static_cast<std::uint32_t>(tile_rows), 1, 1, 1}};
}

}  // namespace tilewise::cuda
