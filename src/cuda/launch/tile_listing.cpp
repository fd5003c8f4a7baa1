#include "cuda/launch/tile_listing.hpp"

#include <algorithm>
#include <limits>

#include "cuda/launch/loaded_kernels.hpp"
#include "problem/argument.hpp"

namespace tilewise::cuda {
namespace {

using core::i64;

core::MaskSummary summary_of(const core::AttentionProblem& problem) {
  return core::MaskSummary::of(problem, kernels::kSummaryBlock, kernels::kSummaryBlock);
}

// Packed sequences are no longer than their blocks reach.
i64 most_columns(const core::AttentionProblem& problem, kernels::Side side) {
  const core::BlockMap& map = problem.blocks;
  const bool of_keys = side == kernels::Side::Queries;
  const i64 all = of_keys ? problem.batch.k_rows : problem.batch.q_rows;
  const i64 reach = of_keys ? i64{map.columns} * map.block_keys : i64{map.rows} * map.block_queries;
  return map.enabled() ? std::min(all, reach) : all;
}

}  // namespace

// The workspace holds the mask's summary, and then each pass's order, lengths and entries.
TileListing::TileListing(const core::AttentionProblem& problem, const Gpu& gpu)
    : gpu_(&gpu), order_(&loaded_kernel(gpu, order_items_entry())) {
  if (summarizes_mask(problem)) {
    summarize_ = &loaded_kernel(gpu, summarize_mask_entry());
    workspace_bytes_ += core::round_up<i64>(summary_of(problem).bytes(), 16);
  }
}

void TileListing::add_pass(const core::AttentionProblem& problem, kernels::Side side,
                           const kernels::Schedule& schedule, int tile_rows, int tile_columns) {
  const i64 in_band = i64{problem.band.left} + problem.band.right + tile_rows + tile_columns;
  const i64 stride =
      1 + core::ceil_div<i64>(std::min(most_columns(problem, side), in_band), tile_columns);
  const i64 lists = i64{schedule.items()} * schedule.turns();
  // Splitting a walk adds up to one more list to a place.
  constexpr i64 kMostEntries = std::numeric_limits<int>::max() / 2;
  if (lists > kMostEntries / stride) {
    problem::fail("the tensors make ", lists, " x ", stride - 1,
                  " tiles; one sparse GPU call takes at most ", kMostEntries);
  }
  passes_.push_back({&loaded_kernel(*gpu_, list_tiles_entry(side)), schedule, tile_rows,
                     tile_columns, static_cast<int>(stride), workspace_bytes_});
  const i64 words = i64{2} * schedule.items() + 1 + lists * stride;
  workspace_bytes_ += core::round_up<std::size_t>(words * sizeof(int), 16);
}

kernels::TileLists TileListing::lists(std::size_t pass, std::byte* workspace) const {
  const Pass& own = passes_[pass];
  auto* order = reinterpret_cast<core::u32*>(workspace + own.offset);
  auto* lengths = reinterpret_cast<int*>(order + own.schedule.items());
  return {.entries = lengths + own.schedule.items(),
          .lengths = lengths,
          .order = order,
          .stride = own.stride};
}

void TileListing::launch(core::AttentionProblem problem, std::byte* workspace, void* stream) const {
  if (summarize_ != nullptr) {
    core::MaskSummary summary = summary_of(problem);
    summary.place(workspace);
    summarize_->launch(
        {blocks_for_rows(*gpu_, summary.blocks()), kernels::kRowKernelThreads, stream}, &summary);
    problem.mask_blocks = summary.map;
  }
  for (std::size_t index = 0; index < passes_.size(); ++index) {
    const Pass& pass = passes_[index];
    const kernels::ListParameters parameters = {problem, pass.schedule, lists(index, workspace),
                                                pass.tile_rows, pass.tile_columns};
    pass.kernel->launch(
        {blocks_for_rows(*gpu_, pass.schedule.items()), kernels::kRowKernelThreads, stream},
        &parameters);
    order_->launch({1, kernels::kOrderThreads, stream}, &parameters);
  }
}

}  // namespace tilewise::cuda
