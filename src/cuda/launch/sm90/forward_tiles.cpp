#include "cuda/launch/forward_tiles.hpp"

#include <algorithm>
#include <numeric>
#include <string_view>

#include "cuda/launch/row_map.hpp"
#include "cuda/launch/sm90/forward_times.hpp"
#include "problem/user_variant.hpp"

namespace tilewise::cuda::sm90 {
namespace {

using kernels::sm90::ForwardConfig;
using Choice = KernelChoice<ForwardConfig>;

bool fits(const Choice& kernel) {
  return kernel.shared_bytes() <= kernels::sm90::kSharedMemoryBytes;
}

bool could_stage(Choice kernel) {
  kernel.config.stages = 2;
  kernel.config.staged_panels = 1;
  return fits(kernel);
}

bool is_narrow(const ForwardConfig& config) {
  return config.head_dim <= 64 && config.value_dim <= 64;
}

// FP8's scale for V is applied once a row, and costs the loop nothing.
bool is_plain(const Choice& kernel) {
  return std::ranges::all_of(kernel.parts, [&](const PartChoice& part) {
    return kernel.config.is_float8() && std::string_view(part.name) == core::ValueScale::kName;
  });
}

// Such a part takes no registers between the tiles that it masks.
bool only_masks_by_position(const Choice& kernel) {
  return std::ranges::all_of(kernel.parts, [](const PartChoice& part) {
    return part.code != nullptr && part.code->only_masks_by_position;
  });
}

// It hides more of exp2, which narrow heads spend more of their time on.
bool third_may_pay(const ForwardConfig& config) {
  const int width = std::max(config.head_dim, config.value_dim);
  return config.is_float8() ? width <= 128 && !config.paged
                            : width <= (config.packs_heads ? 96 : 128);
}

// The most keys whose scores and weights fit in registers beside the output.
int widest_tile(const Choice& kernel) {
  const ForwardConfig& config = kernel.config;
  if (is_heavy(kernel.parts)) {
    return 64;
  }
  if (config.warpgroups == 3) {
    return config.value_dim <= 64   ? 128
           : config.value_dim <= 80 ? 112
           : config.value_dim <= 96 ? 96
                                    : 80;
  }
  return config.value_dim <= 128 ? 128 : config.value_dim <= 192 ? 96 : 80;
}

void choose_tiles(Choice& kernel, int warpgroups, int most_keys,
                  const core::AttentionProblem& problem, const problem::Overrides& forced) {
  ForwardConfig& config = kernel.config;
  const int most_warpgroups = config.value_dim <= 128 && config.head_dim <= 192 ? 3 : 2;
  if (!config.takes_shares) {
    warpgroups = std::clamp(forced.find("warpgroups").value_or(warpgroups), 1, most_warpgroups);
  }
  // A row's bits depend on where its keys are cut, so that must not depend on the number of rows.
  config.warpgroups = problem.batch_invariant ? std::max(warpgroups, 2) : warpgroups;
  const int keys = std::min(widest_tile(kernel), most_keys);
  config.tile_columns = std::clamp(forced.find("tile_keys").value_or(keys) / 16 * 16, 16, 256);
  config.stages = 2;
  while (!fits(kernel)) {
    config.tile_columns -= 16;
  }
  config.tile_columns = fit_to_blocks(config.tile_columns, problem.blocks.block_keys);
  config.warpgroups = warpgroups;
  config.stages = 4;
  // Pages take longer to arrive, which is worth a third stage although it is slower to count.
  while (!fits(kernel)) {
    config.stages = config.paged ? config.stages - 1 : 2;
  }

  // Q in registers saves power, which is what limits wide heads.
  const int registers = config.value_dim / 2 + config.tile_columns * 3 / 4 + config.head_dim / 4;
  const int bookkeeping = config.packs_heads && config.listed ? 8 : 0;
  config.q_in_registers = config.warpgroups < 3 && !is_narrow(config) && config.head_dim <= 160 &&
                          registers + bookkeeping <= 192 && only_masks_by_position(kernel);
  const bool turns_pay = config.warpgroups == 3 || !is_narrow(config);
  config.takes_turns = config.warpgroups > 1 && turns_pay;
}

// A tile of keys is a block of scales, or half of one.
void choose_float8_tiles(Choice& kernel, int warpgroups, const core::AttentionProblem& problem,
                         const problem::Overrides& forced) {
  ForwardConfig& config = kernel.config;
  config.head_dim = core::round_up(config.head_dim, 32);
  config.value_dim = core::round_up(config.value_dim, 32);
  if (!config.takes_shares) {
    warpgroups = std::clamp(forced.find("warpgroups").value_or(warpgroups), 1,
                            config.value_dim <= 128 ? 3 : 2);
  }
  const bool has_room = !is_heavy(kernel.parts) && (config.value_dim <= 128 || is_plain(kernel));
  config.warpgroups = problem.batch_invariant ? std::max(warpgroups, 2) : warpgroups;
  config.stages = 2;
  config.tile_columns = forced.find("tile_keys").value_or(has_room ? 128 : 64) >= 128 ? 128 : 64;
  if (!fits(kernel)) {
    config.tile_columns = 64;
  }
  config.tile_columns = fit_to_blocks(config.tile_columns, problem.blocks.block_keys);
  config.warpgroups = warpgroups;
  config.stages = 4;
  if (!fits(kernel)) {
    config.stages = 2;
  }
  config.chunk_columns = std::gcd(config.value_dim, 64);
  config.takes_turns = warpgroups == 2;
}

TimedKernel fastest_tiling(const ForwardRequest& request) {
  const core::AttentionProblem& problem = request.problem;
  const auto tiled = [&](int warpgroups, int most_keys = 128) {
    Choice kernel = {{request.shape}, request.parts};
    if (kernel.config.is_float8()) {
      choose_float8_tiles(kernel, warpgroups, problem, request.forced);
    } else {
      choose_tiles(kernel, warpgroups, most_keys, problem, request.forced);
    }
    const bool stages_output = could_stage(kernel);
    return with_best_splits(std::move(kernel), stages_output, request);
  };
  TimedKernel best = tiled(request.rows <= tile::kWarpgroupRows ? 1 : 2);
  const ForwardConfig usual = best.kernel.config;
  if (usual.warpgroups != 2 || usual.takes_shares || usual.listed || !is_plain(best.kernel)) {
    return best;
  }
  const auto consider = [&](TimedKernel other) {
    if (other.beats(best)) {
      best = std::move(other);
    }
  };
  // Another width of tile changes a row's bits, and pays only on lengths that are known here.
  const bool width_is_free = !usual.is_float8() && !usual.paged && !problem.batch_invariant &&
                             !problem.batch.hides_lengths();
  if (width_is_free) {
    // Rows that are worth splitting are too long to gain by narrow tiles.
    if (TimedKernel narrow = tiled(2, 64); narrow.splits == 1) {
      consider(std::move(narrow));
    }
    if (forward_grid(request, usual.tile_rows(), 1, 0).blocks <
        static_cast<unsigned>(request.hardware.multiprocessors)) {
      consider(tiled(1));
    }
  }
  if (third_may_pay(usual) && request.rows > usual.tile_rows() &&
      (width_is_free || is_narrow(usual) || usual.is_float8())) {
    consider(tiled(3));
  }
  return best;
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
      problem, rows, gathers || piece_rows % 8 != 0 || config.kv_type != config.type);
  config.piece_rows = config.kv_granule == tile::kByTma ? piece_rows : 0;
}

}  // namespace

void stage_output(Choice& kernel, const core::AttentionProblem& problem) {
  ForwardConfig& config = kernel.config;
  if (config.output != kernels::OutputPath::Vectors || config.packs_heads || config.takes_shares ||
      config.is_float8() || !tma_can_store(problem.out, problem.batch.q_rows, problem.value_dim)) {
    return;
  }
  config.staged_panels = core::ceil_div(config.value_dim, tile::kPanelColumns);
  if (!fits(kernel) && !config.paged) {
    config.stages = 2;
  }
  while (!fits(kernel)) {
    --config.staged_panels;
  }
}

TimedKernel fit_forward(const ForwardRequest& request) {
  const core::AttentionProblem& problem = request.problem;
  TimedKernel timed = fastest_tiling(request);
  ForwardConfig& config = timed.kernel.config;
  const bool gathers = request.forced.flag("gather", false);
  config.q_granule = granule_for({{problem.q, problem.batch.q_rows, problem.head_dim}},
                                 gathers || config.packs_heads || problem.shared_prefixes.given());
  if (config.paged) {
    choose_page_loader(config, problem, gathers);
  } else {
    config.kv_granule = kv_granule_for(problem, problem.batch.k_rows, gathers);
  }
  return timed;
}

}  // namespace tilewise::cuda::sm90
