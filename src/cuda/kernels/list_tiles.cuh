// The kernels that go before a sparse pass.
#pragma once

#include "cuda/kernels/parameters.hpp"
#include "cuda/kernels/rows.cuh"
#include "cuda/tile/layout.hpp"

namespace tilewise::kernels {

// Eight rows at a time, 16 keys to a lane. A block that is seen to be mixed is left early.
TILEWISE_INLINE void summarize_mask(const core::MaskSummary& summary) {
  static_assert(kSummaryBlock == 4 * 16);
  const core::Strided& mask = summary.mask;
  for_each_row(summary.blocks(), [&](core::i64 index) {
    const core::MaskSummary::Block block = summary.block(index);
    const int first_key = ptx::lane() % 4 * 16;
    const int keys = min(block.keys - first_key, 16);
    bool shows_any = false;
    bool hides_any = false;
    for (int first = 0; first < block.queries && !(shows_any && hides_any); first += 8) {
      const int query = min(first + ptx::lane() / 4, block.queries - 1);
      const core::u8* bytes =
          block.corner + query * mask.row_stride + first_key * mask.column_stride;
      if (keys == 16 && mask.column_stride == 1 && reinterpret_cast<core::u64>(bytes) % 8 == 0) {
        const auto* words = reinterpret_cast<const core::u64*>(bytes);
        shows_any |= (words[0] | words[1]) != 0;
        hides_any |= core::has_zero_byte(words[0]) || core::has_zero_byte(words[1]);
      } else {
        for (int key = 0; key < keys; ++key) {
          const bool shows = bytes[key * mask.column_stride] != 0;
          shows_any |= shows;
          hides_any |= !shows;
        }
      }
      shows_any = ptx::any_lane(shows_any);
      hides_any = ptx::any_lane(hides_any);
    }
    if (ptx::lane() == 0) {
      summary.record(index, shows_any, hides_any);
    }
  });
}

// Gives how many it has written.
template <Side kSide>
TILEWISE_INLINE int write_entries(const ListParameters& parameters, const Work& work,
                                  int* entries) {
  const core::TileWalk walk = parameters.band_walk<kSide>(work);
  int count = 0;
  for (int first = walk.tiles.begin; first < walk.tiles.end; first += ptx::kWarpThreads) {
    const int tile = first + ptx::lane();
    const int entry = tile < walk.tiles.end ? parameters.entry_for<kSide>(work, walk, tile) : -1;
    const core::u32 listing = __ballot_sync(ptx::kAllLanes, entry >= 0);
    if (entry >= 0) {
      entries[count + __popc(listing & ((1U << ptx::lane()) - 1))] = entry;
    }
    count += __popc(listing);
  }
  return count;
}

template <Side kSide>
TILEWISE_INLINE void list_tiles(const ListParameters& parameters) {
  const Schedule& schedule = parameters.schedule;
  const TileLists& lists = parameters.lists;
  for_each_row(schedule.items(), [&](core::i64 index) {
    const auto item = static_cast<core::u32>(index);
    int longest = 0;
    for (core::u32 turn = 0; turn < schedule.turns(); ++turn) {
      int* list = lists.entries + lists.start_of(item * schedule.turns() + turn);
      Work work;
      const bool exists =
          schedule.locate<kSide>(parameters.problem, item, parameters.tile_rows, work, turn);
      const int count = exists ? write_entries<kSide>(parameters, work, list + 1) : 0;
      longest = max(longest, count);
      if (ptx::lane() == 0) {
        *list = count;
      }
    }
    if (ptx::lane() == 0) {
      lists.lengths[item] = longest;
      if (item == 0) {
        lists.entries[0] = TileLists::kHiddenTile;
      }
    }
  });
}

struct Sums {
  core::i64 before;  // of the threads before this one
  core::i64 all;
};

// For a whole block of as many warps as one has lanes.
TILEWISE_INLINE Sums sum_over_block(core::i64 value, core::i64* warp_totals) {
  const auto up_to_lane = [](core::i64 sum) {
    for (int distance = 1; distance < ptx::kWarpThreads; distance *= 2) {
      const core::i64 earlier = __shfl_up_sync(ptx::kAllLanes, sum, distance);
      sum += ptx::lane() >= distance ? earlier : 0;
    }
    return sum;
  };
  const core::i64 in_warp = up_to_lane(value);
  if (ptx::lane() == ptx::kWarpThreads - 1) {
    warp_totals[threadIdx.x / ptx::kWarpThreads] = in_warp;
  }
  __syncthreads();
  const core::i64 own_total = warp_totals[ptx::lane()];
  const core::i64 up_to_warp = up_to_lane(own_total);
  __syncthreads();
  return {__shfl_sync(ptx::kAllLanes, up_to_warp - own_total, ptx::warp()) + in_warp - value,
          __shfl_sync(ptx::kAllLanes, up_to_warp, ptx::kWarpThreads - 1)};
}

// One block, whose threads each take a run of items.
TILEWISE_INLINE void order_items(const ListParameters& parameters) {
  static_assert(kOrderThreads == ptx::kWarpThreads * ptx::kWarpThreads);
  __shared__ core::i64 warp_totals[ptx::kWarpThreads];
  const TileLists& lists = parameters.lists;
  const core::u32 items = parameters.schedule.items();
  const auto run = core::ceil_div<core::u32>(items, kOrderThreads);
  const core::u32 begin = core::lesser(threadIdx.x * run, items);
  const core::u32 end = core::lesser(begin + run, items);

  core::i64 length = 0;
  for (core::u32 item = begin; item < end; ++item) {
    length += lists.lengths[item];
  }
  const core::i64 total = sum_over_block(length, warp_totals).all;
  int count = 0;
  for (core::u32 item = begin; item < end; ++item) {
    count += int{goes_first(lists.lengths[item], items, total)};
  }
  const Sums first = sum_over_block(count, warp_totals);
  core::i64 early = first.before;
  core::i64 late = first.all + begin - first.before;
  for (core::u32 item = begin; item < end; ++item) {
    const bool is_early = goes_first(lists.lengths[item], items, total);
    lists.order[is_early ? early : late] = item;
    early += int{is_early};
    late += int{!is_early};
  }
}

}  // namespace tilewise::kernels
