// Where one warp's products get their operands. Whatever the type, a left operand is 16 rows of 32
// bytes in four registers, and a right one is 8 such rows in two.
//
// An accumulator gives a lane two neighbouring columns, where a product of FP32 expects columns
// four apart. A sum does not care about the order, so tiles whose rows are summed over are read to
// match.
#pragma once

#include "cuda/tile/elements.cuh"
#include "cuda/tile/tiles.cuh"

namespace tilewise::tile {

template <int kWords>
struct Fragment {
  u32 words[kWords];
};

template <Element kType>
inline constexpr int kDepth = kStepBytes / core::size_of(kType);

// The left operand for one step over an accumulator's columns.
template <Element kType, bool kZeroesNegatives = false, int kColumns>
TILEWISE_INLINE Fragment<4> fragment_of(const Accumulator<kColumns>& source, int step) {
  Fragment<4> left;
#pragma unroll
  for (int word = 0; word < 4; ++word) {
    if constexpr (kType == Element::Float32) {
      const float value = source.values[4 * step + word % 2 * 2 + word / 2];
      left.words[word] = __float_as_uint(kZeroesNegatives && value < 0 ? 0 : value);
    } else {
      const float* pair = &source.values[8 * step + 2 * word];
      left.words[word] = ptx::pack<kType, kZeroesNegatives>(pair[0], pair[1]);
    }
  }
  return left;
}

// A tile in shared memory, from a row that is a multiple of 16 and a column on 32 bytes. Further
// on, places are counted in rows and in steps of 32 bytes.
template <class Tile>
class TileView {
 public:
  static constexpr Element kType = Tile::kType;

  TILEWISE_INLINE TileView(const Tile& tile, u32 first_row = 0, u32 first_column = 0)
      : corner_(tile.address() + first_row * kPanelRowBytes),
        first_byte_(first_column * Tile::kSize) {}

  [[nodiscard]] TILEWISE_INLINE Fragment<4> left(int row, int step) const {
    Fragment<4> left;
    ptx::load_matrices(left.words, address(row, step, lane() % 16, lane() / 16 * 16));
    return left;
  }

  TILEWISE_INLINE void store_left(int row, int step, const Fragment<4>& left) const {
    if constexpr (ptx::kArchitecture >= 90) {
      ptx::store_matrices(address(row, step, lane() % 16, lane() / 16 * 16), left.words);
    } else {
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const u32 own = address(0, step, lane() / 4, word / 2 * 16 + lane() % 4 * 4);
        ptx::store_shared(ptx::opaque(own) + (row + word % 2 * 8) * kPanelRowBytes,
                          left.words[word]);
      }
    }
  }

  // Sixteen columns of what `store_left` wrote, as the rows of a left operand.
  [[nodiscard]] TILEWISE_INLINE Fragment<4> transposed_left(int column, int step) const {
    const int row = step * kDepth<kType>;
    Fragment<4> left;
    if constexpr (kType == Element::Float32) {
      const u32 stored_byte = lane() / 8 * 4 + lane() / 4 % 2 * 16;
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        left.words[word] = ptx::load_shared(
            address(row, column / 8 + word % 2, lane() % 4 * 2 + word / 2, stored_byte));
      }
    } else {
      ptx::load_matrices_transposed(
          left.words, address(row, column / 16, lane() / 16 * 8 + lane() % 8, lane() / 8 % 2 * 16));
    }
    return left;
  }

  // Two right operands, from 16 rows, for a product that sums over this tile's columns.
  [[nodiscard]] TILEWISE_INLINE Fragment<4> right_of_rows(int row, int step) const {
    Fragment<4> both;
    ptx::load_matrices(both.words,
                       address(row, step, lane() / 16 * 8 + lane() % 8, lane() / 8 % 2 * 16));
    return both;
  }

  // Two right operands, from 16 columns, for a product that sums over this tile's rows.
  [[nodiscard]] TILEWISE_INLINE Fragment<4> right_of_columns(int column, int step) const {
    const int row = step * kDepth<kType>;
    Fragment<4> both;
    if constexpr (kType == Element::Float32) {
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        both.words[word] = ptx::load_shared(
            address(row, column / 8 + word / 2, lane() % 4 * 2 + word % 2, lane() / 4 * 4));
      }
    } else {
      ptx::load_matrices_transposed(both.words,
                                    address(row, column / 16, lane() % 16, lane() / 16 * 16));
    }
    return both;
  }

 private:
  TILEWISE_INLINE static u32 lane() { return ptx::lane(); }

  // Written so that a lane needs only four addresses, and constant offsets from them.
  [[nodiscard]] TILEWISE_INLINE u32 address(u32 row, u32 step, u32 lane_row, u32 lane_byte) const {
    return corner_ +
           swizzled_offset(Tile::kRows, lane_row, first_byte_ + step % 4 * kStepBytes + lane_byte) +
           (step / 4 * Tile::kPanelBytes + row * kPanelRowBytes);
  }

  u32 corner_;
  u32 first_byte_;
};

}  // namespace tilewise::tile
