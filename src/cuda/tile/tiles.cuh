// Typed tiles in shared memory and in a warpgroup's registers, and their products.
#pragma once

#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/tile/layout.hpp"

namespace tilewise::tile {

using core::Element;
using core::i64;
using core::u16;
using core::u32;
using core::u64;
using core::u8;

inline constexpr int kStep = 16;  // the depth of one wgmma

template <Element kElement, int kTileRows, int kTileColumns>
struct alignas(1024) SharedTile {
  static constexpr Element kType = kElement;
  static constexpr int kRows = kTileRows;
  static constexpr int kColumns = kTileColumns;
  static constexpr int kPanels = core::ceil_div(kColumns, kPanelColumns);
  static constexpr int kPanelBytes = kRows * kPanelRowBytes;

  u8 bytes[tile_bytes(kRows, kColumns)];

  TILEWISE_INLINE u8* at(int row, int column) {
    return bytes + swizzled_offset(kRows, row, column);
  }

  [[nodiscard]] TILEWISE_INLINE u32 address(int row = 0, int column = 0) const {
    return ptx::shared_address(bytes) + swizzled_offset(kRows, row, column);
  }

  // The operand for one step of a product that sums over this tile's columns.
  [[nodiscard]] TILEWISE_INLINE ptx::Descriptor column_step(int step) const {
    return ptx::Descriptor::of(address(), 0).plus(swizzled_offset(kRows, 0, step * kStep));
  }

  // The same for a product that sums over its rows.
  [[nodiscard]] TILEWISE_INLINE ptx::Descriptor row_step(int step, int panel = 0) const {
    return ptx::Descriptor::of(address(), kPanelBytes)
        .plus(panel * kPanelBytes + step * kStep * kPanelRowBytes);
  }
};

// 64 rows of FP32 sums, spread over a warpgroup. One of no columns stands in for an unwanted one.
template <int kTileColumns>
struct Accumulator {
  static constexpr int kColumns = kTileColumns;
  static constexpr int kPerRow = kColumns / 4;

  float values[core::greater(2 * kPerRow, 1)];

  TILEWISE_INLINE float& at(int half, int element) {
    return values[fragment_register(half, element)];
  }

  // Calls visit(value, half, element); both indices are constants once it is inlined.
  template <class Visitor>
  TILEWISE_INLINE void for_each(const Visitor& visit) {
#pragma unroll
    for (int index = 0; index < 2 * kPerRow; ++index) {
      visit(values[index], index / 2 % 2, index / 4 * 2 + index % 2);
    }
  }

  TILEWISE_INLINE void clear() {
    for_each([](float& value, int, int) { value = 0; });
  }

  TILEWISE_INLINE void scale_rows(const float (&factors)[2]) {
    for_each([&](float& value, int half, int) { value *= factors[half]; });
  }

  // For rows that saw nothing: weights of 0 do not cancel a NaN that only other rows see.
  TILEWISE_INLINE void clear_rows(const bool (&chosen)[2]) {
    if (__builtin_expect(ptx::any_lane(chosen[0] || chosen[1]), false)) {
      for_each([&](float& value, int half, int) { value = chosen[half] ? 0 : value; });
    }
  }

  TILEWISE_INLINE void pin() {
    for_each([](float& value, int, int) { ptx::pin(value); });
  }
};

// 64 rows of 16-bit elements, spread over a warpgroup as a product's left operand.
template <Element kElement, int kTileColumns>
struct RegisterTile {
  static constexpr int kColumns = kTileColumns;

  using Shared = SharedTile<kElement, kWarpgroupRows, kColumns>;

  u32 pairs[kColumns / 4];

  template <bool kZeroesNegatives = false>
  TILEWISE_INLINE void round_from(const Accumulator<kColumns>& source) {
#pragma unroll
    for (int index = 0; index < kColumns / 4; ++index) {
      pairs[index] = ptx::pack<kElement, kZeroesNegatives>(source.values[2 * index],
                                                           source.values[2 * index + 1]);
    }
  }

  TILEWISE_INLINE void load(const Shared& source) {
#pragma unroll
    for (int step = 0; step < kColumns / kStep; ++step) {
      ptx::load_matrices(&pairs[4 * step], matrix_row(source, step));
    }
  }

  TILEWISE_INLINE void store(Shared& destination) const {
#pragma unroll
    for (int step = 0; step < kColumns / kStep; ++step) {
      const u32* four = column_step(step);
      const u32 matrices[4] = {four[0], four[1], four[2], four[3]};
      ptx::store_matrices(matrix_row(destination, step), matrices);
    }
  }

  TILEWISE_INLINE static u32 matrix_row(const Shared& tile, int step) {
    const int row = static_cast<int>(threadIdx.x / 32 % 4) * kWarpRows + ptx::lane() % 16;
    return tile.address(row, step * kStep + ptx::lane() / 16 * 8);
  }

  [[nodiscard]] TILEWISE_INLINE const u32* column_step(int step) const { return &pairs[4 * step]; }

  TILEWISE_INLINE void pin() {
#pragma unroll
    for (u32& pair : pairs) {
      ptx::pin(pair);
    }
  }
};

// Starts result = a * transpose(b). The result is ready after `await`.
template <class A, class B>
TILEWISE_INLINE void start_product_transposed(Accumulator<B::kRows>& result, const A& a,
                                              const B& b) {
  static_assert(A::kColumns == B::kColumns);
  ptx::wgmma_fence();
#pragma unroll
  for (int step = 0; step < B::kColumns / kStep; ++step) {
    ptx::Wgmma<B::kRows>::template issue<B::kType, false, false>(result.values, a.column_step(step),
                                                                 b.column_step(step), step > 0);
  }
  ptx::wgmma_commit();
}

// Starts result += a * b.
template <class A, class B>
TILEWISE_INLINE void start_adding_product(Accumulator<B::kColumns>& result, const A& a,
                                          const B& b) {
  static_assert(A::kColumns == B::kRows);
  ptx::wgmma_fence();
#pragma unroll
  for (int step = 0; step < B::kRows / kStep; ++step) {
    ptx::Wgmma<B::kColumns>::template issue<B::kType, false, true>(
        result.values, a.column_step(step), b.row_step(step), true);
  }
  ptx::wgmma_commit();
}

// Starts result = the sum over kCount pairs of tiles of transpose(a panel of a) * a panel of b.
template <int kCount, class A, class B>
TILEWISE_INLINE void start_product_of_panels(Accumulator<kPanelColumns>& result, const A* a,
                                             int a_panel, const B* b, int b_panel) {
  constexpr int kSteps = B::kRows / kStep;
  ptx::wgmma_fence();
#pragma unroll
  for (int step = 0; step < kCount * kSteps; ++step) {
    ptx::Wgmma<kPanelColumns>::issue<B::kType, true, true>(
        result.values, a->row_step(step % kSteps, a_panel).plus(step / kSteps * sizeof(A)),
        b->row_step(step % kSteps, b_panel).plus(step / kSteps * sizeof(B)), step > 0);
  }
  ptx::wgmma_commit();
}

// Waits for a product, while the kLater products started after it may still run.
template <int kLater, int kColumns>
TILEWISE_INLINE void await(Accumulator<kColumns>& result) {
  ptx::wgmma_wait<kLater>();
  result.pin();
}

}  // namespace tilewise::tile
