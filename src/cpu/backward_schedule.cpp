#include "cpu/backward_schedule.hpp"

#include <algorithm>
#include <functional>

#include "cpu/forced.hpp"

namespace tilewise::cpu {
namespace {

using core::ceil_div;
using core::i64;

constexpr int kTileKeys = 64;
// A block's panels stay in the second-level cache, beside one tile's keys, values and gradients.
constexpr int kBlockBytes = 512 << 10;
constexpr int kMaxBlockPanels = 64;
// Where only one fits, leaving the cache costs less than fetching each tile for a single panel.
constexpr int kSpillingPanels = 4;
constexpr int kMaxShares = 256;
// A chain under this part of a thread's work only fills gaps, and is never worth cutting.
constexpr double kSmallChain = 0.25;
// Cutting costs time too, so the busiest thread may have this much more than the mean.
constexpr double kTolerableLoad = 1.15;

// About how many scores one head has, judged by its middle query.
double work_of(const core::AttentionProblem& problem, int index) {
  const core::Sequence sequence = problem.batch.sequence(index);
  return static_cast<double>(sequence.queries) *
         (problem.band.keys(sequence, sequence.queries / 2).size() + 1);
}

std::vector<Chain> find_chains(const BackwardCall& call) {
  const core::AttentionProblem& problem = call.problem.forward;
  int sequences = 1;
  int kv_heads = 1;
  problem.features.for_each_enabled([&]<class Part>(const Part& /*part*/) {
    if (const core::Strided& sums = call.part_sums.of<Part>(); sums.column_stride != 0) {
      // Packed sequences have columns of their own.
      const bool joins_sequences = sums.batch_stride == 0 && !problem.batch.packed();
      sequences = joins_sequences ? problem.batch.sequences : sequences;
      kv_heads = sums.head_stride == 0 ? problem.kv_heads : kv_heads;
    }
  });
  std::vector<Chain> chains;
  for (int first = 0; first < problem.batch.sequences; first += sequences) {
    double work = 0;
    for (int index = first; index < first + sequences; ++index) {
      work += work_of(problem, index);
    }
    for (int head = 0; head < problem.kv_heads; head += kv_heads) {
      chains.push_back({{first, first + sequences}, {head, head + kv_heads}, work});
    }
  }
  std::ranges::stable_sort(chains, std::greater(), &Chain::work);
  return chains;
}

// When each share goes to the thread that is free first.
double busiest_load(std::span<const Chain> chains, int shares, int threads) {
  std::vector<double> loads(threads);
  for (const Chain& chain : chains) {
    for (int share = 0; share < shares; ++share) {
      *std::ranges::min_element(loads) += chain.work / shares;
    }
  }
  return std::ranges::max(loads);
}

// More would leave some hands without a panel or a tile.
int most_shares(const BackwardCall& call, const Chain& chain, int panel_rows) {
  const core::AttentionProblem& problem = call.problem.forward;
  i64 most = 1;
  for (int index = chain.sequences.begin; index < chain.sequences.end; ++index) {
    const core::Sequence sequence = problem.batch.sequence(index);
    const i64 panels = ceil_div<i64>(i64{sequence.queries} * problem.group_size(), panel_rows);
    most = std::max(most, std::min<i64>(panels, ceil_div(sequence.keys, call.tile_keys)));
  }
  return static_cast<int>(std::min<i64>(most, kMaxShares));
}

}  // namespace

BackwardSchedule::BackwardSchedule(const BackwardCall& call, int panel_rows, int threads)
    : chains_(find_chains(call)) {
  double mean_load = 0;
  for (const Chain& chain : chains_) {
    mean_load += chain.work / threads;
  }
  shared_count_ = std::ranges::count_if(
      chains_, [&](const Chain& chain) { return chain.work > kSmallChain * mean_load; });
  const int most = shared().empty() ? 1 : most_shares(call, chains_.front(), panel_rows);
  while (shares_ < std::min(most, threads) &&
         busiest_load(shared(), shares_, threads) > kTolerableLoad * mean_load) {
    ++shares_;
  }
  const int forced = forced_or("cpu_shares", {0, kMaxShares}, 0);
  if (forced != 0) {
    shares_ = forced;
    shared_count_ = chains_.size();
  }
  shared_count_ = shares_ == 1 ? 0 : shared_count_;
}

BackwardCall tiled_call(const core::BackwardProblem& problem, int panel_rows) {
  const core::AttentionProblem& forward = problem.forward;
  // Q and dO by row and by column, and dQ.
  const int row_bytes =
      (3 * forward.head_dim + 2 * forward.value_dim) * std::max(core::size_of(forward.q.type), 4);
  const int fitting = kBlockBytes / (row_bytes * panel_rows);
  const int panels = fitting < 2 ? kSpillingPanels : std::min(fitting, kMaxBlockPanels);
  return {.problem = problem,
          .block_panels = forced_or("cpu_block_panels", {1, kMaxBlockPanels}, panels),
          .tile_keys =
              forced_or("cpu_tile_keys", {kTileKeysStep, kMaxTileKeys, kTileKeysStep}, kTileKeys),
          .part_sums = {}};
}

}  // namespace tilewise::cpu
