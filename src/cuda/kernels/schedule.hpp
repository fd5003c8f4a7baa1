// Numbers the work of a forward pass, for a persistent grid to take in order. Tested on the host.
#pragma once

#include "core/problem.hpp"
#include "core/tile_walk.hpp"

namespace tilewise::kernels {

// One tile of query rows, and the keys it meets. With packed heads, row r is query r / pack of
// head `head + r % pack`; otherwise pack is 1.
struct alignas(16) Work {
  core::Sequence sequence;
  core::TileWalk walk;  // never empty: a tile that sees nothing gets one key tile with no keys
  int batch = 0;
  int head = 0;
  int first_row = 0;
  int split = 0;

  // What tells the other warps that no work is left.
  [[nodiscard]] TILEWISE_INLINE bool is_stop() const { return walk.tiles.end == 0; }
};

// A column is one split of one group of packed heads, in one sequence or, when sequences are
// packed, across all of them. Columns are taken in sections whose keys and values fit in L2.
// Within a section late tiles go first: under a causal mask they are the long ones.
struct Schedule {
  int pack = 1;
  int splits = 1;
  core::u32 tiles_per_column = 0;
  core::u32 columns = 0;
  core::u32 section_columns = 1;

  [[nodiscard]] TILEWISE_INLINE core::u32 items() const { return tiles_per_column * columns; }

  // Packed sequences need no table of tiles: sequence s starts at this tile, which leaves room
  // for all of its rows and wastes at most one number.
  [[nodiscard]] TILEWISE_INLINE core::u32 first_tile(int q_start, int index, int tile_rows) const {
    return static_cast<core::u32>(q_start * pack / tile_rows) + index;
  }

  // False for a number that stands for no rows.
  TILEWISE_INLINE bool decode(const core::AttentionProblem& problem, core::u32 item, int tile_rows,
                              int tile_keys, Work& work) const {
    // Counting from the end puts a short section first, where it cannot unbalance the finish.
    const core::u32 from_end = items() - 1 - item;
    const core::u32 first_column = from_end / (section_columns * tiles_per_column) * section_columns;
    const core::u32 width = core::lesser(section_columns, columns - first_column);
    const core::u32 within = from_end - first_column * tiles_per_column;
    core::u32 tile = within / width;
    core::u32 column = first_column + within % width;

    const core::u32 head_groups = problem.heads / pack;
    work.head = static_cast<int>(column % head_groups) * pack;
    column /= head_groups;
    work.split = static_cast<int>(column % splits);
    work.batch = static_cast<int>(column / splits);
    if (problem.batch.packed()) {
      tile = find_sequence(problem.batch, tile, tile_rows, work);
    } else {
      work.sequence = problem.batch.sequence(work.batch);
    }

    const int rows = work.sequence.queries * pack;
    if (tile >= static_cast<core::u32>(core::ceil_div(rows, tile_rows))) {
      return false;
    }
    work.first_row = static_cast<int>(tile) * tile_rows;
    const int last_row = core::lesser(work.first_row + tile_rows, rows) - 1;
    const core::Range queries = {work.first_row / pack, last_row / pack + 1};
    work.walk =
        core::walk_keys(problem.band, work.sequence, queries, tile_keys).split(work.split, splits);
    if (work.walk.tiles.size() == 0) {
      work.sequence.keys = 0;
      work.walk = {{0, 1}, {}};
    }
    return true;
  }

 private:
  // Returns the tile's index in its sequence. Rows past the last offset form one more sequence,
  // with no keys, so that they too are written.
  TILEWISE_INLINE core::u32 find_sequence(const core::Batch& batch, core::u32 tile, int tile_rows,
                                          Work& work) const {
    const auto start_of = [&](int index) { return batch.q_offsets.bounded(index, 0, batch.q_rows); };
    int low = 0;
    for (int high = batch.sequences; low < high;) {
      const int middle = (low + high + 1) / 2;
      if (first_tile(start_of(middle), middle, tile_rows) <= tile) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    work.batch = core::lesser(low, batch.sequences - 1);
    work.sequence = low < batch.sequences
                        ? batch.sequence(low)
                        : core::Sequence{start_of(low), batch.q_rows - start_of(low), 0, 0};
    return tile - first_tile(work.sequence.q_start, low, tile_rows);
  }
};

}  // namespace tilewise::kernels
