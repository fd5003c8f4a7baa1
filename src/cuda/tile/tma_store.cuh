// Results leave through shared memory, from where TMA stores them while their warp goes on.
#pragma once

#include "cuda/tile/loaders.cuh"

namespace tilewise::tile {

// Rounds columns from `first_column` on into the 16 rows of a tile from `first_row` on.
template <int kColumns, class Tile>
TILEWISE_INLINE void round_into(Tile& tile, int first_row, const Accumulator<kColumns>& source,
                                int first_column = 0) {
  const int lane = static_cast<int>(ptx::fresh_lane());
#pragma unroll
  for (int column = 0; column < core::lesser(Tile::kColumns, kColumns); column += kStep) {
    if (first_column + column < kColumns) {
      const float* values = &source.values[(first_column + column) / 2];
      u32 matrices[4];
#pragma unroll
      for (int index = 0; index < 4; ++index) {
        matrices[index] = ptx::pack<Tile::kType>(values[2 * index], values[2 * index + 1]);
      }
      ptx::store_matrices(tile.address(first_row + lane % 16, 2 * column + lane / 16 * 16),
                          matrices);
    }
  }
}

// For one lane. The tile's rows past `rows.count`, and columns past the tensor's, are left out.
template <class Tile>
TILEWISE_INLINE void store_with_tma(const Tile& tile, const void* map, const core::Strided& tensor,
                                    const RowSpan& rows, int first_column = 0) {
  if (rows.count > 0) {
    for_each_panel<Tile>(tensor, rows, [&](int byte, const int(&at)[4]) {
      ptx::tensor_store(map, {first_column + at[0], at[1], at[2], at[3]}, tile.address(0, byte));
    });
  }
}

// For a whole warp, whose `scratch` has room for kPanels. Its last stores must be awaited before
// the block ends.
template <Element kType, int kPanels, int kColumns>
TILEWISE_INLINE void store_through(u8* scratch, const Accumulator<kColumns>& source,
                                   const void* map, const core::Strided& tensor,
                                   const RowSpan& rows) {
  constexpr int kAtOnce = core::lesser(kPanels * kPanelColumns, kColumns);
  auto& tile = *reinterpret_cast<SharedTile<kType, kWarpRows, kAtOnce>*>(scratch);
#pragma unroll
  for (int column = 0; column < kColumns; column += kAtOnce) {
    ptx::wait_for_bulk_reads();
    __syncwarp();
    round_into(tile, 0, source, column);
    ptx::fence_async_proxy();
    __syncwarp();
    if (ptx::elect_one()) {
      store_with_tma(tile, map, tensor, rows, column);
      ptx::commit_bulk_group();
    }
  }
}

}  // namespace tilewise::tile
