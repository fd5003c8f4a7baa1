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

// Sharing a tile among a KV head's query heads pays when their own tiles would be part empty.
int choose_pack(const core::AttentionProblem& problem, const problem::Overrides& forced) {
  const i64 group = problem.group_size();
  // Dropout needs a thread's two rows to be queries eight apart.
  if (group * problem.batch.q_rows > core::kMaxLength ||
      problem.features.get<core::Dropout>().enabled()) {
    return 1;
  }
  const i64 queries = typical_extent(problem.batch).queries;
  const i64 apart = ceil_div<i64>(queries, 128) * group;
  const i64 together = ceil_div<i64>(queries * group, 128);
  return forced.flag("pack", together * 10 < apart * 9) ? problem.group_size() : 1;
}

i64 key_tiles_of(const core::AttentionProblem& problem, int tile_rows, int tile_columns) {
  const i64 band_keys = i64{problem.band.left} + problem.band.right + tile_rows;
  return ceil_div<i64>(std::min(typical_extent(problem.batch).keys, band_keys), tile_columns);
}

int most_splits(const core::AttentionProblem& problem, int tile_rows, int tile_columns, int pack,
                int resident_blocks) {
  constexpr i64 kFewestTilesPerSplit = 2;
  const Extent extent = typical_extent(problem.batch);
  const i64 key_tiles = key_tiles_of(problem, tile_rows, tile_columns);
  // Below this, combining the splits costs more than they save.
  if (key_tiles <= 2 * kFewestTilesPerSplit) {
    return 1;
  }
  const i64 blocks_per_tile = resident_blocks / (problem.heads / pack) / problem.batch.sequences /
                              ceil_div<i64>(extent.queries * pack, tile_rows);
  return static_cast<int>(std::clamp(blocks_per_tile, i64{1}, key_tiles / kFewestTilesPerSplit));
}

// Each split writes an FP32 output that is read again, which with many queries can take longer than
// attending. Times are in nanoseconds on an H100.
int splits_that_pay(int most, const core::AttentionProblem& problem, int tile_columns) {
  constexpr double kFlops = 5800;  // of one multiprocessor
  constexpr double kPartialBytes = 440;
  const double step = 2.0 * 128 * tile_columns * (problem.head_dim + problem.value_dim) / kFlops;
  const double unsplit = static_cast<double>(key_tiles_of(problem, 128, tile_columns)) * step;
  const double partial = 4.0 * problem.batch.slabs() * problem.batch.q_rows * problem.heads *
                         problem.value_dim / kPartialBytes;
  const auto time_with = [&](int splits) {
    return unsplit / splits + (splits > 1 ? 2 * step + splits * partial : 0);
  };
  int best = 1;
  for (int splits = 2; splits <= most; ++splits) {
    best = time_with(splits) < time_with(best) ? splits : best;
  }
  return best;
}

ForwardRequest request_for(const core::AttentionProblem& problem, const Hardware& hardware,
                           const problem::Overrides& forced, const ForwardDuties& duties) {
  const bool takes_shares = duties.shared_queries > 0;
  const int pack = takes_shares ? problem.group_size() : choose_pack(problem, forced);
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
ForwardChoice schedule_kernel(KernelChoice<Config> kernel, int resident_blocks, int pack,
                              const core::AttentionProblem& problem, const Hardware& hardware,
                              const problem::Overrides& forced) {
  Config& config = kernel.config;
  int splits = 1;
  if (!config.paged) {
    splits = most_splits(problem, config.tile_rows(), config.tile_columns, pack, resident_blocks);
    if (hardware.takes_hopper_schedule(problem)) {
      splits = splits_that_pay(splits, problem, config.tile_columns);
    }
    splits = std::clamp(forced.find("splits").value_or(splits), 1, 1024);
  }
  const bool stores_vectors =
      !forced.flag("gather", false) && has_whole_vectors(problem.out, problem.value_dim);
  config.output = splits > 1       ? OutputPath::Splits
                  : stores_vectors ? OutputPath::Vectors
                                   : OutputPath::Elements;

  kernels::Schedule schedule = {.head_step = pack, .pack = pack, .splits = splits};
  if constexpr (std::is_same_v<Config, kernels::sm90::ForwardConfig>) {
    sm90::stage_output(kernel, problem);
    schedule.unit_rows = config.unit_rows();
  }
  const bool has_short_tiles =
      schedule.rows_left_out(problem.batch.q_rows * pack, config.tile_rows()) > 0;
  if (config.takes_tiles) {
    schedule = count_items(schedule, problem, kernels::Side::Queries, config.tile_rows());
  }
  const i64 kv_bytes = typical_extent(problem.batch).keys * (problem.head_dim + problem.value_dim) *
                       core::size_of(config.type);
  return {ForwardKernel(std::move(kernel)),
          choose_grid(schedule, problem, kv_bytes, problem.group_size() / pack, hardware,
                      has_short_tiles),
          resident_blocks};
}

}  // namespace

int tallest_shared_tile(const core::AttentionProblem& problem, const Hardware& hardware,
                        const problem::Overrides& forced) {
  return hardware.takes_hopper_schedule(problem)
             ? 2 * tile::kWarpgroupRows
             : sm80::fit_forward(request_for(problem, hardware, forced, {.shared_queries = 1}))
                   .config.tile_rows();
}

ForwardChoice choose_forward(const core::AttentionProblem& problem, const Hardware& hardware,
                             const problem::Overrides& forced, const ForwardDuties& duties) {
  ForwardRequest request = request_for(problem, hardware, forced, duties);
  const int pack = request.pack;
  if (hardware.takes_hopper_schedule(problem)) {
    return schedule_kernel(sm90::fit_forward(request), hardware.multiprocessors, pack, problem,
                           hardware, forced);
  }
  auto kernel = sm80::fit_forward(std::move(request));
  const int resident_blocks = sm80::resident_blocks(kernel, hardware);
  return schedule_kernel(std::move(kernel), resident_blocks, pack, problem, hardware, forced);
}

}  // namespace tilewise::cuda
