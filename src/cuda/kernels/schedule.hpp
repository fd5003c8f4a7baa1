// Numbers the work of a pass, for a persistent grid to take in order. Tested on the host.
#pragma once

#include "core/divisor.hpp"
#include "core/problem.hpp"
#include "core/tile_walk.hpp"

namespace tilewise::kernels {

// What the rows of a tile of scores are.
enum class Side : core::u8 { Queries, Keys };

// One tile of rows, and the tiles of the other side that it meets. With packed heads, row r is
// query r / pack of head `head + r % pack`.
struct alignas(16) Work {
  core::Sequence sequence;
  core::TileWalk walk;
  int batch = 0;
  int head = 0;
  int first_row = 0;
  int rows = 0;   // of the whole sequence; keys past its length count, as they get a gradient
  int place = 0;  // the sequence's index, which is not `batch` for rows past the last offset
  int split = 0;
  int slot = -1;         // with shares, where a partial result goes; in a relay, the item's flag
  int first_place = -1;  // with shares: of the group whose members the queries are

  // What tells the other warps that no work is left.
  [[nodiscard]] TILEWISE_INLINE bool is_stop() const { return rows == 0; }
};

// Packed sequences need no table of tiles: sequence `place` starts at this tile, which leaves room
// for all its rows and wastes at most one number.
TILEWISE_INLINE core::u32 first_tile_of(int place, int first_row, int tile_rows) {
  return static_cast<core::u32>(first_row / tile_rows) + place;
}

// A strip is all the tiles of one split of one group of heads, in one sequence or, when sequences
// are packed, across all of them. Strips are taken in sections whose inputs fit in L2. Within a
// section, the tiles that a causal mask makes long go first.
struct Schedule {
  core::Divisor tiles_per_strip = 0;
  int strips = 0;
  core::Divisor section_strips = 1;
  core::Divisor head_step = 1;  // heads in a group
  core::Divisor pack = 1;       // of those, how many share a tile
  core::Divisor splits = 1;     // of the columns that a tile of rows meets
  core::Divisor head_groups = 1;
  core::Divisor heads_per_kv_head = 1;
  // One block takes an item for all sequences, or all heads, in turn, when their sums must be
  // added in a fixed order. Such a dimension has no strips of its own.
  int serial_batches = 1;
  core::Divisor serial_heads = 1;
  // Sequences whose strips are neighbours, so that L2 serves the bias that they share.
  core::Divisor inner_batches = 1;
  bool follows_keys = false;  // tiles of queries go first to last, as tiles of keys do
  // If not 0, the rows are counted in units of this many, and the tile that lacks some is the
  // first.
  core::Divisor unit_rows = 0;

  [[nodiscard]] TILEWISE_INLINE core::u32 items() const { return tiles_per_strip * strips; }

  [[nodiscard]] TILEWISE_INLINE core::u32 turns() const { return serial_batches * serial_heads; }

  // Not counting their splits, which are neighbours.
  [[nodiscard]] TILEWISE_INLINE int whole_strips_in_section() const {
    return core::greater(section_strips / splits, 1);
  }

  struct Position {
    core::u32 strip;
    core::u32 tile;
  };

  template <Side kSide>
  [[nodiscard]] TILEWISE_INLINE Position position(core::u32 item) const {
    // Counting from the end puts a short section first, where it cannot unbalance the finish.
    const core::u32 from_end = items() - 1 - item;
    const core::u32 first_strip = from_end / tiles_per_strip / section_strips * section_strips;
    const auto width = core::lesser<core::u32>(section_strips, strips - first_strip);
    const core::u32 within = from_end - first_strip * tiles_per_strip;
    const bool is_whole = static_cast<int>(width) == section_strips;
    const core::u32 rank = is_whole ? within / section_strips : within / width;
    const bool ascends = kSide == Side::Keys || follows_keys;
    return {first_strip + within - rank * width, ascends ? tiles_per_strip - 1 - rank : rank};
  }

  // Counts an item's tile strip by strip, whatever the order in which items are taken. Its splits
  // have one number.
  template <Side kSide>
  [[nodiscard]] TILEWISE_INLINE core::u32 tile_number(core::u32 item) const {
    const Position at = position<kSide>(item);
    return at.strip / splits * tiles_per_strip + at.tile;
  }

  // Fills in everything but the walk. False for a number that stands for no rows.
  template <Side kSide>
  TILEWISE_INLINE bool locate(const core::AttentionProblem& problem, core::u32 item, int tile_rows,
                              Work& work, core::u32 turn = 0) const {
    auto [strip, tile] = position<kSide>(item);
    work.split = static_cast<int>(strip % splits);
    strip = strip / splits;
    const core::u32 inner_batch = strip % inner_batches;
    strip = strip / inner_batches;
    work.head = static_cast<int>(strip % head_groups * head_step + turn % serial_heads);
    work.place =
        static_cast<int>(strip / head_groups * inner_batches + inner_batch + turn / serial_heads);

    const core::Batch& batch = problem.batch;
    int rows = kSide == Side::Queries ? batch.q_rows : batch.k_rows;
    // A short call waits for this code to be fetched, so the usual case goes straight through.
    if (__builtin_expect(batch.hides_lengths(), false)) {
      rows = read_lengths<kSide>(batch, tile_rows, tile, work);
    } else {
      work.batch = work.place;
      work.sequence = {0, batch.q_rows, 0, batch.k_rows};
    }
    work.rows = rows * pack;
    work.first_row = static_cast<int>(tile * tile_rows);
    const bool exists = core::i64{tile} * tile_rows < work.rows;
    if constexpr (kSide == Side::Queries) {
      shorten_first_tile(work, tile_rows);
    }
    return exists;
  }

  [[nodiscard]] TILEWISE_INLINE int rows_left_out(int rows, int tile_rows) const {
    return unit_rows == 0 ? 0 : (core::round_up(rows, tile_rows) - rows) / unit_rows * unit_rows;
  }

  TILEWISE_INLINE void shorten_first_tile(Work& work, int tile_rows) const {
    if (unit_rows == 0) {
      return;
    }
    const int lacking = rows_left_out(work.rows, tile_rows);
    work.rows = core::lesser(work.rows, work.first_row + tile_rows - lacking);
    work.first_row = core::greater(work.first_row - lacking, 0);
  }

  // Of all the work's splits.
  template <Side kSide>
  [[nodiscard]] TILEWISE_INLINE core::TileWalk walk(const core::Band& band, const Work& work,
                                                    int tile_rows, int tile_columns) const {
    const int end = work.first_row + tile_rows;
    if constexpr (kSide == Side::Queries) {
      const core::Range queries = {work.first_row / pack,
                                   (core::lesser(end, work.rows) - 1) / pack + 1};
      return core::walk_keys(band, work.sequence, queries, tile_columns);
    } else {
      const core::Range keys = {work.first_row, core::lesser(end, work.sequence.keys)};
      if (keys.size() == 0) {
        return {};
      }
      // Rows past the sequence's keys must be masked in every tile.
      const core::TileWalk whole = core::walk_queries(band, work.sequence, keys, tile_columns);
      return {whole.tiles, keys.end == end ? whole.full : core::Range{}};
    }
  }

  // TileWalk::split, without its division.
  [[nodiscard]] TILEWISE_INLINE core::TileWalk split_of(const Work& work,
                                                        const core::TileWalk& whole) const {
    return whole.piece(work.split, (whole.tiles.size() + splits - 1) / splits);
  }

  [[nodiscard]] TILEWISE_INLINE int kv_head_of(const Work& work) const {
    return work.head / heads_per_kv_head;
  }

 private:
  // Finds the work's sequence, and gives its rows. `tile` then counts from the sequence's start.
  template <Side kSide>
  TILEWISE_INLINE int read_lengths(const core::Batch& batch, int tile_rows, core::u32& tile,
                                   Work& work) const {
    const core::IndexArray& offsets = kSide == Side::Queries ? batch.q_offsets : batch.k_offsets;
    core::Range rows = {0, kSide == Side::Queries ? batch.q_rows : batch.k_rows};
    if (batch.packed()) {
      work.place = find_sequence(offsets, batch.sequences, rows.end, tile, tile_rows);
      rows.begin = offsets.bounded(work.place, 0, rows.end);
      tile -= first_tile_of(work.place, rows.begin * pack, tile_rows);
      if (work.place < batch.sequences) {
        rows.end = offsets.bounded(work.place + 1, rows.begin, rows.end);
      }
    }
    work.batch = core::lesser(work.place, batch.sequences - 1);
    // Rows past the last offset form one more sequence, which sees nothing, so they are written.
    work.sequence = work.place < batch.sequences ? batch.sequence(work.place)
                    : kSide == Side::Queries     ? core::Sequence{rows.begin, rows.size(), 0, 0}
                                                 : core::Sequence{0, 0, rows.begin, 0};
    return rows.size();
  }

  [[nodiscard]] TILEWISE_INLINE int find_sequence(const core::IndexArray& offsets, int sequences,
                                                  int rows, core::u32 tile, int tile_rows) const {
    int low = 0;
    for (int high = sequences; low < high;) {
      const int middle = (low + high + 1) / 2;
      if (first_tile_of(middle, offsets.bounded(middle, 0, rows) * pack, tile_rows) <= tile) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return low;
  }
};

}  // namespace tilewise::kernels
