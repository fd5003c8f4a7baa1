// The walks of a sparse pass, which a kernel lists beforehand. Tested on the host.
#pragma once

#include "core/sparsity.hpp"
#include "cuda/kernels/schedule.hpp"

namespace tilewise::kernels {

// A listed walk goes through places in `entries` rather than through tiles. An entry is a tile's
// number, with these bits below it.
enum EntryBit : core::u8 { kIsPartial, kIsMixed, kIsMasked, kEntryBits };

struct TileLists {
  // The first place holds it, for a walk that needs some tile although it sees none.
  static constexpr int kHiddenTile = 1 << kIsPartial;

  int* entries = nullptr;  // after that, for each turn of each item: a count, and so many entries
  int* lengths = nullptr;  // of each item's longest list
  core::u32* order = nullptr;  // in which items are taken
  int stride = 0;

  [[nodiscard]] TILEWISE_INLINE int start_of(core::u32 list) const {
    return 1 + static_cast<int>(list) * stride;
  }

  [[nodiscard]] TILEWISE_INLINE core::TileWalk walk(core::u32 list) const {
    const int first = start_of(list) + 1;
    return {{first, first + entries[first - 1]}, {}};
  }
};

// Items keep their order, which suits L2. Only those far longer than the mean go first, so that
// none of them is left for last. No item of a causal mask is.
TILEWISE_INLINE bool goes_first(int length, core::u32 items, core::i64 total_length) {
  return core::i64{length} * items > 3 * total_length;
}

inline constexpr int kOrderThreads = 1024;

struct ListParameters {
  core::AttentionProblem problem;
  Schedule schedule;
  TileLists lists;
  int tile_rows = 0;
  int tile_columns = 0;

  template <Side kSide>
  [[nodiscard]] TILEWISE_INLINE core::TileWalk band_walk(const Work& work) const {
    return schedule.walk<kSide>(problem.band, work, tile_rows, tile_columns);
  }

  // For a tile of that walk. Negative if it is left out.
  template <Side kSide>
  [[nodiscard]] TILEWISE_INLINE int entry_for(const Work& work, const core::TileWalk& walk,
                                              int tile) const {
    constexpr bool kKeyMajor = kSide == Side::Keys;
    const core::Sequence& sequence = work.sequence;
    const int end = core::lesser(work.first_row + tile_rows, kKeyMajor ? sequence.keys : work.rows);
    const core::Range rows = {work.first_row / schedule.pack, (end - 1) / schedule.pack + 1};
    const core::Range columns = {
        tile * tile_columns,
        core::lesser((tile + 1) * tile_columns, kKeyMajor ? sequence.queries : sequence.keys)};
    const core::Range heads = {work.head,
                               work.head + (kKeyMajor ? schedule.head_step : schedule.pack)};
    const core::Sight sight =
        core::sight_of(problem, work.batch, sequence, heads, kKeyMajor ? columns : rows,
                       kKeyMajor ? rows : columns);
    if (!sight.visited) {
      return -1;
    }
    return tile << kEntryBits | int{walk.partial(tile)} << kIsPartial |
           int{sight.mixed} << kIsMixed | int{sight.masked} << kIsMasked;
  }
};

inline constexpr int kSummaryBlock = 64;

}  // namespace tilewise::kernels
