#pragma once

#include "core/philox.hpp"
#include "cuda/tile/tiles.cuh"

namespace tilewise::tile {

// Negates the weights that are dropped: rounding can then zero them for free, and backward still
// has their size. `first_row` is this thread's upper row, and both count from the sequence's start.
template <bool kTransposed, int kColumns>
TILEWISE_INLINE void negate_dropped(Accumulator<kColumns>& weights,
                                    const core::RandomStream& stream, u32 threshold, int first_row,
                                    int first_column) {
#pragma unroll
  for (int draw = 0; draw < Accumulator<kColumns>::kPerRow / 2; ++draw) {
    // It also serves the element two further on, whose column is eight further on.
    const int element = draw / 2 * 4 + draw % 2;
    const u32 column = first_column + fragment_column(ptx::lane(), element);
    const core::WordPair bits =
        kTransposed ? stream.draw(column, first_row) : stream.draw(first_row, column);
    const u32 leading[2][2] = {{bits.first << 16, bits.first}, {bits.second << 16, bits.second}};
#pragma unroll
    for (int corner = 0; corner < 4; ++corner) {
      const int query = corner / 2;
      const int key = corner % 2;
      float& weight =
          kTransposed ? weights.at(key, element + 2 * query) : weights.at(query, element + 2 * key);
      weight = leading[query][key] >= threshold << 16 ? weight : -weight;
    }
  }
}

}  // namespace tilewise::tile
