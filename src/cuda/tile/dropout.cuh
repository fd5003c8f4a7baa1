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
  for (int element = 0; element < Accumulator<kColumns>::kPerRow; ++element) {
    if (element / 2 % 2 == 1) {
      continue;  // served by the draw for the column eight before
    }
    const u32 column = first_column + fragment_column(ptx::lane(), element);
    const core::WordPair bits =
        kTransposed ? stream.draw(column, first_row) : stream.draw(first_row, column);
#pragma unroll
    for (int query = 0; query < 2; ++query) {
#pragma unroll
      for (int key = 0; key < 2; ++key) {
        const u32 word = query == 0 ? bits.first : bits.second;
        const bool is_kept = (key == 0 ? word << 16 : word) >= threshold << 16;
        float& weight = kTransposed ? weights.at(key, element + 2 * query)
                                    : weights.at(query, element + 2 * key);
        weight = is_kept ? weight : -weight;
      }
    }
  }
}

}  // namespace tilewise::tile
