#include "cuda/launch/forward_choice.hpp"

#include <algorithm>
#include <string_view>
#include <type_traits>

#include "cuda/launch/forward_tiles.hpp"
#include "cuda/launch/row_map.hpp"

namespace tilewise::cuda {
namespace {

using core::ceil_div;
using core::i64;
using kernels::OutputPath;

bool may_pack(const core::AttentionProblem& problem) {
  // Dropout needs a thread's two rows to be queries eight apart.
  return i64{problem.group_size()} * problem.batch.q_rows <= core::kMaxLength &&
         !problem.features.get<core::Dropout>().enabled();
}

// Sharing a tile among a KV head's query heads pays when their own tiles would be part empty.
bool packing_fills_tiles(const core::AttentionProblem& problem) {
  const i64 group = problem.group_size();
  const i64 queries = typical_extent(problem.batch).queries;
  return ceil_div<i64>(queries * group, 128) * 10 < ceil_div<i64>(queries, 128) * group * 9;
}

ForwardRequest request_for(const core::AttentionProblem& problem, const Hardware& hardware,
                           const problem::Overrides& forced, const ForwardDuties& duties,
                           bool packs) {
  const bool takes_shares = duties.shared_queries > 0;
  const int pack =
      takes_shares || (may_pack(problem) && forced.flag("pack", packs)) ? problem.group_size() : 1;
  const i64 queries = !takes_shares        ? typical_extent(problem.batch).queries
                      : duties.takes_tiles ? core::kMaxLength
                                           : duties.shared_queries;
  std::vector<PartChoice> parts = choose_parts(problem, pack > 1, false);
  if (problem.q.type == core::Element::Float8E4M3) {
    // FP8's kernel folds these into each row's scale.
    std::erase_if(parts, [](const PartChoice& part) {
      const std::string_view name = part.name;
      return name == core::QueryScale::kName || name == core::KeyScale::kName;
    });
  }
  return {problem,
          hardware,
          forced,
          {.type = problem.q.type,
           .kv_type = problem.k.type,
           .out_type = problem.out.type,
           .head_dim = core::round_up(problem.head_dim, 16),
           .value_dim = core::round_up(problem.value_dim, 16),
           .packs_heads = pack > 1,
           .scales_first = needs_scaling_first(problem),
           .full_precision = needs_full_precision(problem),
           .paged = problem.pages.enabled(),
           .takes_tiles = duties.takes_tiles,
           .takes_shares = takes_shares,
           .listed = is_listed(problem)},
          std::move(parts),
          pack,
          queries * pack};
}

template <class Config>
ForwardChoice schedule_kernel(KernelChoice<Config> kernel, int splits, int resident_blocks,
                              const ForwardRequest& request) {
  const core::AttentionProblem& problem = request.problem;
  Config& config = kernel.config;
  splits = config.paged ? 1 : std::clamp(request.forced.find("splits").value_or(splits), 1, 1024);
  const bool stores_vectors =
      !request.forced.flag("gather", false) && has_whole_vectors(problem.out, problem.value_dim);
  config.output = splits > 1       ? OutputPath::Splits
                  : stores_vectors ? OutputPath::Vectors
                                   : OutputPath::Elements;
  int unit_rows = 0;
  if constexpr (std::is_same_v<Config, kernels::sm90::ForwardConfig>) {
    sm90::stage_output(kernel, problem);
    unit_rows = config.unit_rows();
  }
  const Grid grid = forward_grid(request, config.tile_rows(), splits, unit_rows);
  return {ForwardKernel(std::move(kernel)), grid, resident_blocks};
}

ForwardChoice choose_for_warps(const ForwardRequest& request) {
  // With fewer, joining the splits costs more than they save.
  constexpr int kFewestTilesPerSplit = 2;
  auto kernel = sm80::fit_forward(request);
  const int resident_blocks = sm80::resident_blocks(kernel, request.hardware);
  const int splits = most_splits(request, kernel.config.tile_rows(), kernel.config.tile_columns,
                                 resident_blocks, kFewestTilesPerSplit);
  return schedule_kernel(std::move(kernel), splits, resident_blocks, request);
}

}  // namespace

int tallest_shared_tile(const core::AttentionProblem& problem, const Hardware& hardware,
                        const problem::Overrides& forced) {
  return hardware.takes_hopper_schedule(problem)
             ? 2 * tile::kWarpgroupRows
             : sm80::fit_forward(
                   request_for(problem, hardware, forced, {.shared_queries = 1}, true))
                   .config.tile_rows();
}

ForwardChoice choose_forward(const core::AttentionProblem& problem, const Hardware& hardware,
                             const problem::Overrides& forced, const ForwardDuties& duties) {
  const bool packs = packing_fills_tiles(problem);
  const ForwardRequest usual = request_for(problem, hardware, forced, duties, packs);
  if (!hardware.takes_hopper_schedule(problem)) {
    return choose_for_warps(usual);
  }
  const auto scheduled = [&](sm90::TimedKernel timed, const ForwardRequest& request) {
    return schedule_kernel(std::move(timed.kernel), timed.splits, hardware.multiprocessors,
                           request);
  };
  sm90::TimedKernel best = sm90::fit_forward(usual);
  // Between very few queries and many, it depends on how the tiles fill the GPU.
  const int queries = problem.batch.q_rows;
  if (problem.group_size() > 1 && queries > tile::kWarpgroupRows && queries <= 1536 &&
      usual.parts.empty() && !usual.shape.paged && !usual.shape.listed &&
      !problem.batch.hides_lengths()) {
    const ForwardRequest other = request_for(problem, hardware, forced, duties, !packs);
    if (sm90::TimedKernel timed = sm90::fit_forward(other); timed.beats(best)) {
      return scheduled(std::move(timed), other);
    }
  }
  return scheduled(std::move(best), usual);
}

}  // namespace tilewise::cuda
