#include "cpu/schedule.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>

#include "core/tile_walk.hpp"
#include "cpu/forced.hpp"

namespace tilewise::cpu {
namespace {

using core::ceil_div;
using core::i64;

constexpr int kTileKeys = 128;
// A lone wide panel prefetches a whole tile at once, whose strided rows must all stay in the cache.
// Small blocks take such tiles too.
constexpr int kShortTileKeys = 64;
// A block's queries and outputs stay in the second-level cache, beside one tile of K and V.
constexpr int kBlockBytes = 768 << 10;
constexpr int kMaxBlockPanels = 64;
// Enough that the last block to finish leaves the other threads idle only briefly.
constexpr int kBlocksPerThread = 6;
// So many share a copy of K and V that more would gain little.
constexpr int kThriftyPanels = 8;
// Of the busiest thread, over the mean.
constexpr double kTolerableLoad = 1.1;
// A share that passes whole pieces by less does not need another.
constexpr double kRoundingSlack = 0.01;
// Rows cost about the same if each sees this much of their job's keys.
constexpr double kEvenSight = 0.9;
// Keys are split until no panel has more than this share of the work. It is not the thread count,
// which would then change the bits of a result.
constexpr int kWantedPanels = 128;
// Joining costs more for more rows, so they need longer parts.
constexpr int kSplitKeysPerRow = 128;
constexpr core::Range kLeastSplitKeys = {256, 1024};
constexpr int kMaxSplits = 256;

// What TILEWISE_FORCE asks for.
struct Forced {
  std::optional<int> splits = forced("splits", {1, kMaxSplits});
  std::optional<int> block_panels = forced("cpu_block_panels", {1, kMaxBlockPanels});
  std::optional<int> tile_keys =
      forced("cpu_tile_keys", {kTileKeysStep, kMaxTileKeys, kTileKeysStep});
};

double panel_cost(const Job& job, int panel_rows) {
  return cost_of(std::min<i64>(job.rows, panel_rows), job.keys);
}

int whole_part(double value, int most) {
  return static_cast<int>(std::max(std::min<double>(value, most), 1.0));
}

// A power of two, as thread counts mostly are.
int most_splits(const Job& job) {
  const i64 least =
      std::clamp<i64>(job.rows * kSplitKeysPerRow, kLeastSplitKeys.begin, kLeastSplitKeys.end);
  return static_cast<int>(std::bit_floor<core::u64>(job.keys.size() / least));
}

// Equal pieces, rather than full ones and a small rest.
int piece_size(i64 total, i64 most) {
  return static_cast<int>(ceil_div(total, ceil_div(total, most)));
}

// A larger piece of `total` than the `usual` one, if whole pieces of that size make up a thread's
// share. Small ones even out the threads' loads, but each reads its keys for less work.
int coarser_piece(i64 total, int usual, int most, double thread_share) {
  for (int size = piece_size(total, most); size > usual; size = piece_size(total, size - 1)) {
    const double pieces = std::ceil(thread_share * (1 - kRoundingSlack) / size);
    if (pieces * size <= kTolerableLoad * thread_share) {
      return size;
    }
  }
  return usual;
}

// Whether its first and last rows see about as many keys as all together.
bool has_even_rows(const core::AttentionProblem& problem, const Job& job) {
  const core::Sequence sequence = problem.batch.sequence(job.sequence);
  const int least = std::min(problem.band.keys(sequence, 0).size(),
                             problem.band.keys(sequence, sequence.queries - 1).size());
  return !problem.is_sparse() && least >= kEvenSight * job.keys.size();
}

// The narrow layout would take each head of a block through the tiles that any of them lists.
bool heads_see_other_tiles(const core::AttentionProblem& problem) {
  return problem.blocks.listed.head_stride != 0 || problem.mask_blocks.listed.head_stride != 0;
}

}  // namespace

Schedule::Schedule(const core::AttentionProblem& problem, std::span<const Job> jobs, int panel_rows,
                   int threads)
    : problem_(problem), panel_rows_(panel_rows), parts_(problem.batch.sequences) {
  // Backward must round each score as forward did, and has only the wide layout. In FP64 the two
  // layouts always round differently. A user's hooks know only the wide one.
  tiling_.narrow = forced_or("cpu_narrow", {0, 1}, 1) != 0 && problem.state.data == nullptr &&
                   !problem.features.get<core::UserVariant>().enabled() &&
                   !(problem.batch_invariant && problem.q.type == core::Element::Float64);
  cut_jobs(jobs, threads);
  number_parts();
  if (threads > 1) {
    std::ranges::stable_sort(cuts_, std::greater{}, &Cut::block_cost);
  }
  blocks_before_.reserve(cuts_.size() + 1);
  blocks_before_.push_back(0);
  for (const Cut& cut : cuts_) {
    blocks_before_.push_back(blocks_before_.back() +
                             ceil_div<i64>(cut.job->rows, cut.block_rows) *
                                 ceil_div(problem.kv_heads, cut.block_heads) * cut.splits);
    tiling_.most_rows = std::max(tiling_.most_rows, cut.block_rows * cut.block_heads);
    tiling_.most_heads = std::max(tiling_.most_heads, cut.block_heads);
    tiling_.most_tile_keys = std::max(tiling_.most_tile_keys, cut.tile_keys);
  }
}

void Schedule::cut_jobs(std::span<const Job> jobs, int threads) {
  const Forced forced;
  const int columns = problem_.head_dim + problem_.value_dim;
  const int panel_bytes = columns * std::max(core::size_of(problem_.q.type), 4) * panel_rows_;
  const int most_panels = std::min(kBlockBytes / panel_bytes, kMaxBlockPanels);
  double total = 0;
  for (const Job& job : jobs) {
    total += static_cast<double>(ceil_div<i64>(job.rows, panel_rows_) * problem_.kv_heads) *
             panel_cost(job, panel_rows_);
  }

  cuts_.reserve(jobs.size());
  for (const Job& job : jobs) {
    const i64 head_panels = ceil_div<i64>(job.rows, panel_rows_);
    const double whole_cost = panel_cost(job, panel_rows_);
    Cut cut{.job = &job};
    if (!problem_.batch_invariant) {
      cut.splits =
          forced.splits.value_or(whole_part(whole_cost * kWantedPanels / total, most_splits(job)));
    }
    const bool is_short = (head_panels == 1 && !problem_.batch_invariant) ||
                          problem_.blocks.block_keys % kTileKeys != 0;
    cut.tile_keys = forced.tile_keys.value_or(is_short ? kShortTileKeys : kTileKeys);
    const double thread_share = total * cut.splits / (whole_cost * threads);  // in such panels
    const int panels = forced.block_panels.value_or(
        threads == 1 ? most_panels : whole_part(thread_share / kBlocksPerThread, most_panels));
    int head_share = piece_size(head_panels, panels);
    if (head_panels == 1 && !heads_see_other_tiles(problem_)) {
      cut.block_heads = piece_size(problem_.kv_heads, panels);
      // Heads that are neighbours in memory are read fastest together.
      if (!forced.block_panels && problem_.k.head_stride < problem_.k.row_stride) {
        cut.block_heads =
            coarser_piece(problem_.kv_heads, cut.block_heads, most_panels, thread_share);
      }
    } else if (!forced.block_panels && has_even_rows(problem_, job)) {
      head_share = coarser_piece(head_panels, head_share, std::min(most_panels, kThriftyPanels),
                                 thread_share);
    }
    cut.block_rows = head_share * panel_rows_;
    cut.block_cost = whole_cost / cut.splits * head_share * cut.block_heads;
    cuts_.push_back(cut);
  }
}

// A member's parts are those of its group, and then its own.
void Schedule::number_parts() {
  for (Cut& cut : cuts_) {
    const Job& job = *cut.job;
    for (const int member : job.members) {
      parts_[member].count = cut.splits;
    }
    if (job.members.empty()) {
      RowParts& parts = parts_[job.sequence];
      cut.first_part = parts.count;
      parts = {record_count_, parts.count + cut.splits};
      record_count_ += parts.count == 1 ? 0 : job.rows * problem_.kv_heads * parts.count;
    }
  }
}

Block Schedule::block(i64 index) const {
  const auto start = std::ranges::upper_bound(blocks_before_, index) - 1;
  const Cut& cut = cuts_[start - blocks_before_.begin()];
  const Job& job = *cut.job;
  const auto split = static_cast<int>((index - *start) % cut.splits);
  const i64 within = (index - *start) / cut.splits;
  const i64 per_head = ceil_div<i64>(job.rows, cut.block_rows);
  const i64 head_panels = ceil_div<i64>(job.rows, panel_rows_);
  // A head's blocks go together, so its keys stay cached, and backwards, so that causal work ends
  // with its shortest blocks.
  const i64 place = per_head - 1 - within % per_head;
  const auto row_at = [&](i64 at) {
    return std::min(at * head_panels / per_head * panel_rows_, job.rows);
  };
  const i64 first_row = row_at(place);
  const i64 first_head = within / per_head * cut.block_heads;
  const i64 end_head = std::min<i64>(first_head + cut.block_heads, problem_.kv_heads);
  // Splits share out the whole job's tiles, so that a row's shares are the same in any block.
  const core::Range tiles =
      core::walk_between(job.keys, job.keys, cut.tile_keys).split(split, cut.splits).tiles;
  const auto key_at = [&](int tile) {
    return core::clamped(tile * cut.tile_keys, job.keys.begin, job.keys.end);
  };
  return {.readers = {.sequence = job.sequence,
                      .members = job.members.empty() ? nullptr : job.members.data(),
                      .keys = {key_at(tiles.begin), key_at(tiles.end)}},
          .kv_heads = {static_cast<int>(first_head), static_cast<int>(end_head)},
          .first_row = first_row,
          .rows = static_cast<int>(row_at(place + 1) - first_row),
          .tile_keys = cut.tile_keys,
          .part = cut.first_part + split};
}

}  // namespace tilewise::cpu
