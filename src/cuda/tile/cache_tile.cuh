// Products by one warp, of 16 rows in registers and a tile of keys or values as the cache has them.
//
// FP8 is widened in registers. A lane then gets four neighbouring columns of every 16, where a
// product expects two pairs eight apart. A sum does not care about the order if Q is loaded to
// match; an output is put back in order at the end.
#pragma once

#include "cuda/ptx/float8.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/tile/tiles.cuh"

namespace tilewise::tile {

template <Element kStored, int kTileRows, int kTileColumns>
class CacheTile {
 public:
  static constexpr bool kIsFloat8 = kStored == Element::Float8E4M3;
  static constexpr int kRows = kTileRows;
  static constexpr int kColumns = kTileColumns;
  static constexpr int kRowBytes = kColumns * core::size_of(kStored);

  TILEWISE_INLINE u8* at(int row, int byte) { return tile_.at(row, byte); }

  // Where a lane's two pairs of a row start, within 16 columns.
  TILEWISE_INLINE static int pair_column(int lane, int pair) {
    return kIsFloat8 ? lane % 4 * 4 + 2 * pair : fragment_column(lane, 2 * pair);
  }

  // scores = queries * transpose(this)
  template <Element kType>
  TILEWISE_INLINE void score(Accumulator<kRows>& scores,
                             const RegisterTile<kType, kColumns>& queries) const {
    scores.clear();
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
#pragma unroll
      for (int rows = 0; rows < kRows / kStep; ++rows) {
        u32 four[4];
        ptx::load_matrices(four, matrix_row(rows, block, ptx::lane() / 16, ptx::lane() / 8 % 2));
#pragma unroll
        for (int eight = 0; eight < 2; ++eight) {
          float* sums = &scores.values[8 * rows + 4 * eight];
          if constexpr (kIsFloat8) {
            add_widened<kType>(sums, queries.column_step(2 * block), four[2 * eight]);
            add_widened<kType>(sums, queries.column_step(2 * block + 1), four[2 * eight + 1]);
          } else {
            ptx::mma<kType>(sums, queries.column_step(block), four[2 * eight], four[2 * eight + 1]);
          }
        }
      }
    }
  }

  // output += weights * the first columns of this
  template <Element kType, int kOutputs>
  TILEWISE_INLINE void add_weighted(Accumulator<kOutputs>& output,
                                    const RegisterTile<kType, kRows>& weights) const {
#pragma unroll
    for (int rows = 0; rows < kRows / kStep; ++rows) {
#pragma unroll
      for (int block = 0; block < kBlocks * kOutputs / kColumns; ++block) {
        u32 four[4];
        ptx::load_matrices_transposed(
            four, matrix_row(rows, block, ptx::lane() / 8 % 2, ptx::lane() / 16));
#pragma unroll
        for (int unit = 0; unit < 2; ++unit) {
          const u32 upper = four[2 * unit];
          const u32 lower = four[2 * unit + 1];
          const u32* left = weights.column_step(rows);
          if constexpr (kIsFloat8) {
            float* sums = &output.values[16 * block + 8 * unit];
            add_widened<kType>(sums, left, __byte_perm(upper, lower, 0x6420));
            add_widened<kType>(sums + 4, left, __byte_perm(upper, lower, 0x7531));
          } else {
            ptx::mma<kType>(&output.values[8 * block + 4 * unit], left, upper, lower);
          }
        }
      }
    }
  }

  // With FP8, `add_weighted` leaves lane t with columns 4t, 4t + 2, 4t + 1 and 4t + 3 of every 16.
  template <int kOutputs>
  TILEWISE_INLINE static void put_in_order(Accumulator<kOutputs>& output, int half) {
    if constexpr (kIsFloat8) {
      const int source = ptx::lane() / 4 * 4 + ptx::lane() % 4 / 2;
#pragma unroll
      for (int first = 0; first < output.kPerRow; first += 4) {
        float ordered[4];
#pragma unroll
        for (int element = 0; element < 4; ++element) {
          const int lane = source + element / 2 * 2;
          const int held = first + element % 2 * 2;
          const float for_even = ptx::from_lane(output.at(half, held), lane);
          const float for_odd = ptx::from_lane(output.at(half, held + 1), lane);
          ordered[element] = ptx::lane() % 2 == 0 ? for_even : for_odd;
        }
#pragma unroll
        for (int element = 0; element < 4; ++element) {
          output.at(half, first + element) = ordered[element];
        }
      }
    }
  }

 private:
  // A block is 16 rows of 32 bytes, which make two by two matrices.
  static constexpr int kBlocks = kRowBytes / kStepBytes;
  static_assert(kRowBytes % kStepBytes == 0 && kRows % kStep == 0);

  [[nodiscard]] TILEWISE_INLINE u32 matrix_row(int rows, int block, int down, int across) const {
    const u32 own = tile_.address(down * 8 + ptx::lane() % 8, block % 4 * kStepBytes + across * 16);
    return ptx::opaque(own) + swizzled_offset(kRows, rows * kStep, block / 4 * kPanelRowBytes);
  }

  template <Element kType>
  TILEWISE_INLINE static void add_widened(float* sums, const u32* left, u32 four_float8) {
    ptx::mma<kType>(sums, left, ptx::widen_float8_pair<kType>(static_cast<u16>(four_float8)),
                    ptx::widen_float8_pair<kType>(static_cast<u16>(four_float8 >> 16)));
  }

  SharedTile<kStored, kRows, kColumns> tile_;
};

}  // namespace tilewise::tile
