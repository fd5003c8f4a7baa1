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

  [[nodiscard]] TILEWISE_INLINE constexpr TileWalk within(Range bounds) const {
    return {{greater(tiles.begin, bounds.begin), lesser(tiles.end, bounds.end)}, full};
  }

  // One of `count` consecutive shares; late ones may be empty.
  [[nodiscard]] TILEWISE_INLINE constexpr TileWalk split(int index, int count) const {
    return piece(index, ceil_div(tiles.size(), count));
  }

  [[nodiscard]] TILEWISE_INLINE constexpr TileWalk piece(int index, int size) const {
    const int begin = lesser(tiles.begin + index * size, tiles.end);
    return {{begin, lesser(begin + size, tiles.end)}, full};
  }
};

// For a block whose first and last rows see these ranges of the other side.
TILEWISE_INLINE constexpr TileWalk walk_between(Range first, Range last, int tile_size) {
  if (last.end <= first.begin) {
    return {};
  }
  return {{first.begin / tile_size, ceil_div(last.end, tile_size)},
          {ceil_div(last.begin, tile_size), first.end / tile_size}};
}

// `queries` is not empty and lies inside the sequence.
TILEWISE_INLINE constexpr TileWalk walk_keys(const Band& band, const Sequence& sequence,
                                             Range queries, int tile_size) {
  return walk_between(band.keys(sequence, queries.begin), band.keys(sequence, queries.end - 1),
                      tile_size);
}

// The transposed walk: the query tiles that a block of keys visits.
TILEWISE_INLINE constexpr TileWalk walk_queries(const Band& band, const Sequence& sequence,
                                                Range keys, int tile_size) {
  return walk_between(band.queries(sequence, keys.begin), band.queries(sequence, keys.end - 1),
                      tile_size);
}

}  // namespace tilewise::core
