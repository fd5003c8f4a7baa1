#include "cpu/schedule.hpp"

#include <algorithm>

#include "cpu/forced.hpp"

namespace tilewise::cpu {
namespace {

using core::ceil_div;
using core::i64;

constexpr int kTileKeys = 128;
// A lone panel prefetches a whole tile at once, whose strided rows must all stay in the cache.
constexpr int kLonePanelTileKeys = 64;
// A block's queries and outputs stay in the second-level cache, beside one tile of K and V.
constexpr int kBlockBytes = 768 << 10;
constexpr int kMaxBlockPanels = 64;
// Enough that the last block to finish leaves the other threads idle only briefly.
constexpr int kBlocksPerThread = 6;
// Keys are split until there are this many panels. It is not the thread count, which would then
// change the bits of a result.
constexpr int kWantedPanels = 128;
constexpr int kLeastSplitKeys = 1024;
constexpr int kMaxSplits = 256;

struct Extent {
  i64 panels = 0;     // of all sequences and KV heads
  i64 most_rows = 1;  // of one sequence and KV head
  int most_keys = 0;  // that one sequence's queries see together
};

i64 rows_of(const core::AttentionProblem& problem, const core::Sequence& sequence) {
  return i64{sequence.queries} * problem.group_size();
}

Extent measure(const core::AttentionProblem& problem, int panel_rows) {
  Extent extent;
  for (int index = 0; index < problem.batch.sequences; ++index) {
    const core::Sequence sequence = problem.batch.sequence(index);
    if (sequence.queries == 0) {
      continue;
    }
    const i64 rows = rows_of(problem, sequence);
    extent.panels += ceil_div<i64>(rows, panel_rows) * problem.kv_heads;
    extent.most_rows = std::max(extent.most_rows, rows);
    extent.most_keys =
        std::max(extent.most_keys, problem.band.keys(sequence, sequence.queries - 1).end -
                                       problem.band.keys(sequence, 0).begin);
  }
  return extent;
}

int choose_splits(const Extent& extent) {
  const i64 wanted = kWantedPanels / std::max<i64>(extent.panels, 1);
  return static_cast<int>(
      std::max<i64>(std::min<i64>(wanted, extent.most_keys / kLeastSplitKeys), 1));
}

int choose_block_panels(const core::AttentionProblem& problem, const Extent& extent, int panel_rows,
                        int splits, int threads) {
  const int scalar_bytes = std::max(core::size_of(problem.q.type), 4);
  const int panel_bytes = (problem.head_dim + problem.value_dim) * scalar_bytes * panel_rows;
  i64 most = std::min(kBlockBytes / panel_bytes, kMaxBlockPanels);
  if (threads > 1) {
    most = std::min(most, extent.panels * splits / (i64{threads} * kBlocksPerThread));
  }
  return static_cast<int>(std::max<i64>(most, 1));
}

// Equal pieces, rather than full ones and a small rest.
int piece_size(i64 total, i64 most) {
  return static_cast<int>(ceil_div(total, ceil_div(total, most)));
}

Tiling choose_tiling(const core::AttentionProblem& problem, int panel_rows, int threads) {
  const Extent extent = measure(problem, panel_rows);
  const bool invariant = problem.batch_invariant;
  const int splits = invariant ? 1 : forced_or("splits", {1, kMaxSplits}, choose_splits(extent));
  const int panels = forced_or("cpu_block_panels", {1, kMaxBlockPanels},
                               choose_block_panels(problem, extent, panel_rows, splits, threads));
  const i64 head_panels = ceil_div<i64>(extent.most_rows, panel_rows);
  return {.block_rows = piece_size(head_panels, panels) * panel_rows,
          .block_heads = head_panels == 1 ? piece_size(problem.kv_heads, panels) : 1,
          .tile_keys = forced_or("cpu_tile_keys", {kTileKeysStep, kMaxTileKeys, kTileKeysStep},
                                 head_panels == 1 && !invariant ? kLonePanelTileKeys : kTileKeys),
          .splits = splits,
          // Backward must round each score as forward did, and has only the wide layout.
          .narrow = forced_or("cpu_narrow", {0, 1}, 1) != 0 && problem.state.data == nullptr &&
                    !invariant};
}

}  // namespace

Schedule::Schedule(const core::AttentionProblem& problem, int panel_rows, int threads)
    : problem_(problem), tiling_(choose_tiling(problem, panel_rows, threads)) {
  blocks_before_.reserve(static_cast<std::size_t>(problem.batch.sequences) + 1);
  blocks_before_.push_back(0);
  for (int index = 0; index < problem.batch.sequences; ++index) {
    const i64 rows = rows_of(problem, problem.batch.sequence(index));
    blocks_before_.push_back(blocks_before_.back() +
                             ceil_div<i64>(rows, tiling_.block_rows) *
                                 ceil_div<i64>(problem.kv_heads, tiling_.block_heads));
  }
}

Block Schedule::block(i64 index, int split) const {
  const auto start = std::ranges::upper_bound(blocks_before_, index) - 1;
  const auto sequence = static_cast<int>(start - blocks_before_.begin());
  const i64 rows = rows_of(problem_, problem_.batch.sequence(sequence));
  const i64 per_head = ceil_div<i64>(rows, tiling_.block_rows);
  const i64 within = index - *start;
  // A head's blocks go together, so its keys stay cached, and backwards, so that causal work ends
  // with its shortest blocks.
  const i64 first_row = (per_head - 1 - within % per_head) * tiling_.block_rows;
  const i64 first_head = within / per_head * tiling_.block_heads;
  const i64 end_head = std::min<i64>(first_head + tiling_.block_heads, problem_.kv_heads);
  return {.sequence = sequence,
          .kv_heads = {static_cast<int>(first_head), static_cast<int>(end_head)},
          .first_row = first_row,
          .rows = static_cast<int>(std::min<i64>(rows - first_row, tiling_.block_rows)),
          .split = split};
}

}  // namespace tilewise::cpu
