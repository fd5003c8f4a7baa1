// One step of a walk, whether it goes through tiles or through a list of them.
#pragma once

#include "cuda/kernels/tile_lists.hpp"
#include "cuda/ptx/arithmetic.cuh"
#include "cuda/tile/thread_rows.cuh"
#include "cuda/tile/tiles.cuh"

namespace tilewise::kernels {

template <bool kListed>
class Visit {
 public:
  // For a whole warp.
  TILEWISE_INLINE Visit(const TileLists& lists, int step)
      : entry_(kListed ? ptx::uniform(__ldg(lists.entries + step)) : step) {}

  [[nodiscard]] TILEWISE_INLINE int tile() const { return kListed ? entry_ >> kEntryBits : entry_; }

  [[nodiscard]] TILEWISE_INLINE bool is_partial(const core::TileWalk& walk) const {
    return kListed ? has(kIsPartial) : walk.partial(entry_);
  }
  [[nodiscard]] TILEWISE_INLINE bool is_mixed() const { return kListed && has(kIsMixed); }
  [[nodiscard]] TILEWISE_INLINE bool is_masked() const { return !kListed || has(kIsMasked); }

 private:
  [[nodiscard]] TILEWISE_INLINE bool has(EntryBit bit) const { return (entry_ >> bit & 1) != 0; }

  int entry_;
};

// Hides the blocks of a mixed tile that are not listed. The rows of a transposed one are keys.
template <bool kTransposed, int kColumns>
TILEWISE_INLINE void hide_unlisted(tile::Accumulator<kColumns>& scores, const core::BlockMap& map,
                                   const tile::ThreadRows& rows, int first_column) {
  const core::u32 down = kTransposed ? map.block_keys : map.block_queries;
  const core::u32 across = kTransposed ? map.block_queries : map.block_keys;
  const int own[2] = {static_cast<int>(rows.index[0] / down),
                      static_cast<int>(rows.index[1] / down)};
  core::u32 shown[2] = {};  // a bit for each step of columns
  int block = static_cast<int>(first_column / across);
#pragma unroll 1
  for (int start = 0; start < kColumns; start = static_cast<int>(++block * across) - first_column) {
    const core::u32 from_start = ~0U << start / core::kBlockStep;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const bool listed = map.lists(rows.batch, rows.head[half], kTransposed ? block : own[half],
                                    kTransposed ? own[half] : block);
      shown[half] = listed ? shown[half] | from_start : shown[half] & ~from_start;
    }
  }
  scores.for_each([&](float& score, int half, int element) {
    if ((shown[half] >> tile::fragment_column(0, element) / core::kBlockStep & 1) == 0) {
      score = ptx::negative_infinity();
    }
  });
}

}  // namespace tilewise::kernels
