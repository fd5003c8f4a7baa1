#pragma once

#include "core/band.hpp"

namespace tilewise::core {

// The key tiles that one block of queries visits. Tile t holds keys [t * size, (t + 1) * size).
struct TileWalk {
  Range tiles;
  Range full;  // every key of these is inside the band of every query, so they need no bounds

  [[nodiscard]] TILEWISE_INLINE constexpr bool partial(int tile) const {
    return !full.contains(tile);
  }

  // One of `count` consecutive shares; late ones may be empty.
  [[nodiscard]] TILEWISE_INLINE constexpr TileWalk split(int index, int count) const {
    const int share = ceil_div(tiles.size(), count);
    const int begin = lesser(tiles.begin + index * share, tiles.end);
    return {{begin, lesser(begin + share, tiles.end)}, full};
  }
};

// `queries` is not empty and lies inside the sequence.
TILEWISE_INLINE constexpr TileWalk walk_keys(const Band& band, const Sequence& sequence,
                                             Range queries, int tile_size) {
  const Range first = band.keys(sequence, queries.begin);
  const Range last = band.keys(sequence, queries.end - 1);
  if (last.end <= first.begin) {
    return {};
  }
  return {{first.begin / tile_size, ceil_div(last.end, tile_size)},
          {ceil_div(last.begin, tile_size), first.end / tile_size}};
}

}  // namespace tilewise::core
