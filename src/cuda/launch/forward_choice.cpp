#include "cuda/launch/forward_choice.hpp"

#include <algorithm>
#include <numeric>

#include "cuda/launch/row_map.hpp"

namespace tilewise::cuda {
namespace {

using core::ceil_div;
using core::i64;
using kernels::sm90::ForwardConfig;
using kernels::sm90::OutputPath;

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

bool is_narrow(const ForwardConfig& config) {
  return config.head_dim <= 64 && config.value_dim <= 64;
}

// Narrow heads spend as long on exp2 as on products, and a third warpgroup hides more of it. That
// is worth up to a fifth more scores, which its taller tiles waste at the edges and the diagonal.
int choose_warpgroups(const ForwardKernel& kernel, const core::AttentionProblem& problem,
                      int pack) {
  const Extent extent = typical_extent(problem.batch);
  const i64 rows = extent.queries * pack;
  if (rows <= tile::kWarpgroupRows) {
    return 1;
  }
  const i64 span = std::min<i64>(problem.band.left, extent.keys) +
                   std::min<i64>(problem.band.right, extent.keys);
  const auto scores = [&](i64 tile_rows) {
    const i64 edges =
        std::min(problem.band.left, problem.band.right) < extent.keys ? 2 * tile_rows / pack : 0;
    return static_cast<double>(core::round_up(rows, tile_rows)) *
           static_cast<double>(std::min(span, extent.keys) + edges);
  };
  return is_narrow(kernel.config) && kernel.parts.empty() && scores(192) < 1.2 * scores(128) ? 3
                                                                                             : 2;
}

// The most keys whose scores and weights fit in registers beside the output.
int widest_tile(const ForwardKernel& kernel) {
  const ForwardConfig& config = kernel.config;
  const auto is_direct = [](const PartChoice& part) {
    return part.config.operand == tile::OperandPath::Direct;
  };
  if (kernel.parts.size() > 3 || std::ranges::any_of(kernel.parts, is_direct)) {
    return 64;  // such hooks need the registers, and would take long to compile for more
  }
  if (config.warpgroups == 3) {
    return config.value_dim <= 64 ? 128 : 64;
  }
  return config.value_dim <= 128 ? 128 : config.value_dim <= 192 ? 96 : 80;
}

void choose_tiles(ForwardKernel& kernel, int warpgroups, bool is_invariant,
                  const problem::Overrides& forced) {
  ForwardConfig& config = kernel.config;
  const int most_warpgroups = config.value_dim <= 128 && config.head_dim <= 192 ? 3 : 2;
  if (!config.takes_shares) {
    warpgroups = std::clamp(forced.find("warpgroups").value_or(warpgroups), 1, most_warpgroups);
  }
  // A row's bits depend on where its keys are cut, so that must not depend on the number of rows.
  config.warpgroups = is_invariant ? std::max(warpgroups, 2) : warpgroups;
  config.tile_columns =
      std::clamp(forced.find("tile_keys").value_or(widest_tile(kernel)) / 16 * 16, 16, 256);
  const auto fits = [&] { return kernel.shared_bytes() <= kernels::sm90::kSharedMemoryBytes; };
  config.stages = 2;
  while (!fits()) {
    config.tile_columns -= 16;
  }
  config.warpgroups = warpgroups;
  config.stages = std::max(forced.find("stages").value_or(4), 2);
  // Pages take longer to arrive, which is worth a third stage although it is slower to count.
  while (!fits()) {
    config.stages = config.paged ? config.stages - 1 : 2;
  }

  // Q in registers and a skipped rescale each save power, which is what limits wide heads.
  const int registers = config.value_dim / 2 + config.tile_columns * 3 / 4 + config.head_dim / 4;
  config.q_in_registers =
      forced.flag("q_in_registers", config.warpgroups < 3 && !is_narrow(config) &&
                                        registers <= 192 && kernel.parts.empty());
  config.skips_rescale = forced.flag("skip_rescale", !is_narrow(config));
  const bool turns_pay = config.warpgroups == 3 || (!is_narrow(config) && config.value_dim <= 128);
  config.takes_turns = config.warpgroups > 1 && forced.flag("turns", turns_pay);
}

int choose_splits(const core::AttentionProblem& problem, const ForwardConfig& config, int pack,
                  const Hardware& hardware) {
  constexpr i64 kFewestTilesPerSplit = 2;
  const Extent extent = typical_extent(problem.batch);
  const i64 band_keys = i64{problem.band.left} + problem.band.right + config.tile_rows();
  const i64 key_tiles = ceil_div<i64>(std::min(extent.keys, band_keys), config.tile_columns);
  // Below this, combining the splits costs more than they save.
  if (key_tiles <= 2 * kFewestTilesPerSplit) {
    return 1;
  }
  const i64 blocks_per_tile = hardware.multiprocessors / (problem.heads / pack) /
                              problem.batch.sequences /
                              ceil_div<i64>(extent.queries * pack, config.tile_rows());
  return static_cast<int>(std::clamp(blocks_per_tile, i64{1}, key_tiles / kFewestTilesPerSplit));
}

// TMA copies pieces of whole swizzle patterns, eight rows each, that never leave a page.
void choose_page_loader(ForwardConfig& config, const core::AttentionProblem& problem,
                        bool gathers) {
  const core::Pages& pages = problem.pages;
  const int piece_rows = problem.batch.k_rows <= pages.size ? config.tile_columns
                         : problem.batch.key_starts.data == nullptr
                             ? std::gcd(pages.size, config.tile_columns)
                             : 1;
  const int rows = pages.count > 0 && problem.batch.k_rows > 0 ? pages.size : 0;
  config.kv_granule = kv_granule_for(
      problem, rows, gathers || piece_rows % 8 != 0 || config.page_type != config.type);
  config.piece_rows = config.kv_granule == tile::kByTma ? piece_rows : 0;
}

void choose_access_paths(ForwardConfig& config, const core::AttentionProblem& problem, int splits,
                         bool gathers) {
  const core::Batch& batch = problem.batch;
  config.q_granule = granule_for({{problem.q, batch.q_rows, problem.head_dim}},
                                 gathers || config.packs_heads || problem.shared_prefixes.given());
  if (config.paged) {
    choose_page_loader(config, problem, gathers);
  } else {
    config.kv_granule = kv_granule_for(problem, batch.k_rows, gathers);
  }
  config.output = splits > 1 ? OutputPath::Splits
                  : !gathers && has_whole_vectors(problem.out, problem.value_dim)
                      ? OutputPath::Vectors
                      : OutputPath::Elements;
}

}  // namespace

ForwardChoice choose_forward(const core::AttentionProblem& problem, const Hardware& hardware,
                             const problem::Overrides& forced, const ForwardDuties& duties) {
  const bool takes_shares = duties.shared_queries > 0;
  const int pack = takes_shares ? problem.group_size() : choose_pack(problem, forced);
  ForwardKernel kernel = {{.type = problem.q.type,
                           .head_dim = core::round_up(problem.head_dim, 16),
                           .value_dim = core::round_up(problem.value_dim, 16),
                           .packs_heads = pack > 1,
                           .scales_first = needs_scaling_first(problem),
                           .paged = problem.pages.enabled(),
                           .page_type = problem.k.type,
                           .takes_tiles = duties.takes_tiles,
                           .takes_shares = takes_shares},
                          choose_parts(problem, pack > 1, false)};
  const bool has_few_rows =
      !duties.takes_tiles && duties.shared_queries * pack <= tile::kWarpgroupRows;
  const int warpgroups = !takes_shares  ? choose_warpgroups(kernel, problem, pack)
                         : has_few_rows ? 1
                                        : 2;
  choose_tiles(kernel, warpgroups, problem.batch_invariant, forced);
  const int splits = kernel.config.paged ? 1
                                         : std::clamp(forced.find("splits").value_or(choose_splits(
                                                          problem, kernel.config, pack, hardware)),
                                                      1, 1024);
  choose_access_paths(kernel.config, problem, splits, forced.flag("gather", false));

  kernels::Schedule schedule = {.head_step = pack, .pack = pack, .splits = splits};
  if (duties.takes_tiles) {
    schedule = count_items(schedule, problem, kernels::Side::Queries, kernel.config.tile_rows());
  }
  const i64 kv_bytes =
      typical_extent(problem.batch).keys * (problem.head_dim + problem.value_dim) * 2;
  return {std::move(kernel),
          choose_grid(schedule, problem, kv_bytes, problem.group_size() / pack, hardware, forced)};
}

}  // namespace tilewise::cuda
