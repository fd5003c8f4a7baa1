// Typed tiles in shared memory and in registers.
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

inline constexpr int kStep = 16;  // the depth of one product of 16-bit elements

template <Element kElement, int kTileRows, int kTileColumns>
struct alignas(1024) SharedTile {
  static constexpr Element kType = kElement;
  static constexpr int kRows = kTileRows;
  static constexpr int kColumns = kTileColumns;
  static constexpr int kSize = core::size_of(kType);
  static constexpr int kRowBytes = kColumns * kSize;
  static constexpr int kPanelBytes = kRows * kPanelRowBytes;

  u8 bytes[tile_bytes(kRows, kColumns, kSize)];

  TILEWISE_INLINE u8* at(int row, int byte) { return bytes + swizzled_offset(kRows, row, byte); }

  [[nodiscard]] TILEWISE_INLINE u32 address(int row = 0, int byte = 0) const {
    return ptx::shared_address(bytes) + swizzled_offset(kRows, row, byte);
  }

  // The operand for one step of a product that sums over this tile's columns.
  [[nodiscard]] TILEWISE_INLINE ptx::Descriptor column_step(int step, int first_row = 0) const {
    return ptx::Descriptor::of(address(), 0)
        .plus(swizzled_offset(kRows, first_row, step * kStepBytes));
  }

  // The same for a product that sums over its rows.
  [[nodiscard]] TILEWISE_INLINE ptx::Descriptor row_step(int step, int panel = 0) const {
    return ptx::Descriptor::of(address(), kPanelBytes)
        .plus(panel * kPanelBytes + step * kStep * kPanelRowBytes);
  }
};

// FP32 sums: 16 rows in each warp. One of no columns stands in for an unwanted one.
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

  // To and from 16 x kColumns floats in shared memory, four for each lane in turn.
  TILEWISE_INLINE void store(void* destination) const {
#pragma unroll
    for (int block = 0; block < kColumns / 8; ++block) {
      const float* four = &values[4 * block];
      static_cast<float4*>(destination)[32 * block + ptx::lane()] = {four[0], four[1], four[2],
                                                                     four[3]};
    }
  }

  TILEWISE_INLINE void load(const void* source) {
#pragma unroll
    for (int block = 0; block < kColumns / 8; ++block) {
      set_block(block, static_cast<const float4*>(source)[32 * block + ptx::lane()]);
    }
  }

  TILEWISE_INLINE void add(const void* source) {
#pragma unroll
    for (int block = 0; block < kColumns / 8; ++block) {
      const float4 four = static_cast<const float4*>(source)[32 * block + ptx::lane()];
      const float* own = &values[4 * block];
      set_block(block, {own[0] + four.x, own[1] + four.y, own[2] + four.z, own[3] + four.w});
    }
  }

  TILEWISE_INLINE void set_block(int block, const float4& four) {
    values[4 * block] = four.x;
    values[4 * block + 1] = four.y;
    values[4 * block + 2] = four.z;
    values[4 * block + 3] = four.w;
  }

  TILEWISE_INLINE void pin() {
    for_each([](float& value, int, int) { ptx::pin(value); });
  }
};

// A product's left operand, of 16-bit elements: 16 rows in each warp.
template <Element kElement, int kTileColumns>
struct RegisterTile {
  static constexpr int kColumns = kTileColumns;

  u32 pairs[core::greater(kColumns / 4, 1)];

  template <bool kZeroesNegatives = false>
  TILEWISE_INLINE void round_from(const Accumulator<kColumns>& source) {
#pragma unroll
    for (int index = 0; index < kColumns / 4; ++index) {
      pairs[index] = ptx::pack<kElement, kZeroesNegatives>(source.values[2 * index],
                                                           source.values[2 * index + 1]);
    }
  }

  // The source may be wider.
  template <class Shared>
  TILEWISE_INLINE void load(const Shared& source) {
    const int lane = static_cast<int>(ptx::fresh_lane());
#pragma unroll
    for (int step = 0; step < kColumns / kStep; ++step) {
      ptx::load_matrices(&pairs[4 * step], matrix_row(source, step, lane));
    }
  }

  template <class Shared>
  TILEWISE_INLINE void store(Shared& destination) const {
#pragma unroll
    for (int step = 0; step < kColumns / kStep; ++step) {
      const u32* four = column_step(step);
      const u32 matrices[4] = {four[0], four[1], four[2], four[3]};
      ptx::store_matrices(matrix_row(destination, step, ptx::lane()), matrices);
    }
  }

  template <class Shared>
  TILEWISE_INLINE static u32 matrix_row(const Shared& tile, int step, int lane) {
    const int row = static_cast<int>(threadIdx.x / 32 % 4) * kWarpRows + lane % 16;
    return tile.address(row, step * kStepBytes + lane / 16 * 16);
  }

  // Call it after any loop whose products take this tile, unless the loop writes it.
  TILEWISE_INLINE void keep_until_here() const {
#pragma unroll
    for (int step = 0; step < kColumns / kStep; ++step) {
      ptx::keep_operand(column_step(step));
    }
  }

  [[nodiscard]] TILEWISE_INLINE const u32* column_step(int step) const { return &pairs[4 * step]; }

  TILEWISE_INLINE void pin() {
#pragma unroll
    for (int index = 0; index < kColumns / 4; ++index) {
      ptx::pin(pairs[index]);
    }
  }
};

}  // namespace tilewise::tile
