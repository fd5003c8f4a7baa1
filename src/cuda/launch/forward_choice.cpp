#include "cuda/launch/forward_choice.hpp"

#include <algorithm>
#include <cmath>

#include "cuda/launch/row_map.hpp"
#include "problem/argument.hpp"

namespace tilewise::cuda {
namespace {

using core::ceil_div;
using core::i64;
using kernels::sm90::ForwardConfig;
using kernels::sm90::OutputPath;

// One sequence, or the average one of a packed batch.
struct Extent {
  i64 queries;
  i64 keys;
};

Extent typical_extent(const core::Batch& batch) {
  const i64 shares = batch.packed() ? batch.sequences : 1;
  return {ceil_div<i64>(batch.q_rows, shares), ceil_div<i64>(batch.k_rows, shares)};
}

bool is_banded(const core::Band& band, const Extent& extent) {
  return band.left < extent.keys || band.right < std::max(extent.queries, extent.keys);
}

// Sharing a tile among a KV head's query heads pays when their own tiles would be part empty.
int choose_pack(const core::AttentionProblem& problem, const problem::Overrides& forced) {
  const i64 group = problem.group_size();
  if (group * problem.batch.q_rows > core::kMaxLength) {
    return 1;
  }
  const i64 queries = typical_extent(problem.batch).queries;
  const i64 apart = ceil_div<i64>(queries, 128) * group;
  const i64 together = ceil_div<i64>(queries * group, 128);
  return forced.find("pack").value_or(together * 10 < apart * 9) != 0 ? problem.group_size() : 1;
}

int choose_warpgroups(const ForwardConfig& config, i64 rows, bool has_parts) {
  if (rows <= tile::kWarpgroupRows) {
    return 1;
  }
  // Narrow heads spend as long on exp2 as on products, and a third warpgroup hides more of it.
  const bool is_narrow = config.head_dim <= 64 && config.value_dim <= 64 && !has_parts;
  const bool pads_little = core::round_up<i64>(rows, 192) * 10 <= core::round_up<i64>(rows, 128) * 11;
  return is_narrow && pads_little ? 3 : 2;
}

// The most keys whose scores and weights fit in registers beside the output.
int widest_tile(const ForwardConfig& config) {
  if (config.warpgroups == 3) {
    return config.value_dim <= 64 ? 128 : 64;
  }
  return config.value_dim <= 128 ? 128 : config.value_dim <= 192 ? 96 : 80;
}

tile::OperandConfig operand_config(const core::Strided& operand,
                                   const core::AttentionProblem& problem, bool packs_heads) {
  using tile::OperandPath;
  // A packed sequence may start at any key.
  const bool is_aligned = row_alignment(operand) == 16 && !problem.batch.packed();
  const bool is_staged = operand.column_stride == 1 && operand.type != core::Element::Float64;
  return {.path = !is_staged   ? OperandPath::Direct
                  : is_aligned ? OperandPath::Aligned
                               : OperandPath::Staged,
          .type = operand.type,
          .one_row = operand.row_stride == 0 && (!packs_heads || operand.head_stride == 0)};
}

std::vector<PartChoice> choose_parts(const core::AttentionProblem& problem, bool packs_heads) {
  std::vector<PartChoice> parts;
  problem.features.for_each_enabled([&]<class Part>(const Part& part) {
    parts.push_back({Part::kName, {}});
    if constexpr (core::HasOperand<Part>) {
      parts.back().operand = operand_config(part.operand, problem, packs_heads);
    }
  });
  return parts;
}

void choose_tiles(ForwardKernel& kernel, i64 rows, const problem::Overrides& forced) {
  ForwardConfig& config = kernel.config;
  const int most_warpgroups = config.value_dim <= 128 && config.head_dim <= 192 ? 3 : 2;
  config.warpgroups = std::clamp(
      forced.find("warpgroups").value_or(choose_warpgroups(config, rows, !kernel.parts.empty())), 1,
      most_warpgroups);
  config.tile_keys = std::clamp(forced.find("tile_keys").value_or(widest_tile(config)) / 16 * 16, 16, 256);
  config.stages = 2;
  const auto fits = [&] { return kernel.shared_bytes() <= kernels::sm90::kSharedMemoryBytes; };
  while (!fits()) {
    config.tile_keys -= 16;
  }
  config.stages = std::max(forced.find("stages").value_or(4), 2);
  while (!fits()) {
    config.stages = 2 + (config.stages - 2) / 2;
  }
  config.q_in_registers = forced.find("q_in_registers").value_or(0) != 0;
  config.takes_turns = config.warpgroups > 1 && forced.find("turns").value_or(1) != 0;
  config.skips_rescale = forced.find("skip_rescale").value_or(0) != 0;
}

int choose_splits(const core::AttentionProblem& problem, const ForwardConfig& config, i64 tiles,
                  const Hardware& hardware) {
  constexpr i64 kFewestTilesPerSplit = 2;
  const i64 band_keys = i64{problem.band.left} + problem.band.right + config.tile_rows();
  const i64 key_tiles =
      ceil_div<i64>(std::min(typical_extent(problem.batch).keys, band_keys), config.tile_keys);
  // Below this, combining the splits costs more than they save.
  if (key_tiles <= 2 * kFewestTilesPerSplit) {
    return 1;
  }
  return static_cast<int>(
      std::clamp(hardware.multiprocessors / tiles, i64{1}, key_tiles / kFewestTilesPerSplit));
}

// As many columns as keep their keys and values in L2 while their tiles run.
i64 choose_section(const core::AttentionProblem& problem, int pack, const Hardware& hardware) {
  const i64 longest_guess = typical_extent(problem.batch).keys * (problem.batch.packed() ? 4 : 1);
  const i64 head_bytes = std::max<i64>(longest_guess, 1) * (problem.head_dim + problem.value_dim) * 2;
  const i64 kv_heads = std::max<i64>(hardware.l2_bytes / 3 / head_bytes, 1);
  return kv_heads * (problem.group_size() / pack);
}

}  // namespace

int ForwardKernel::shared_bytes() const {
  int operand_bytes = 0;
  for (const PartChoice& part : parts) {
    operand_bytes += part.operand.bytes_per_warp(config.tile_keys);
  }
  return config.shared_bytes(operand_bytes);
}

ForwardKernel with_access_paths(ForwardKernel kernel, const core::AttentionProblem& problem,
                                bool avoids_tma) {
  ForwardConfig& config = kernel.config;
  const core::Batch& batch = problem.batch;
  const bool q_by_tma = !avoids_tma && !config.packs_heads && tma_can_address(problem.q, batch.q_rows);
  const bool kv_by_tma = !avoids_tma && tma_can_address(problem.k, batch.k_rows) &&
                         tma_can_address(problem.v, batch.k_rows);
  config.q_granule = q_by_tma ? kernels::sm90::kByTma : row_alignment(problem.q);
  config.kv_granule = kv_by_tma ? kernels::sm90::kByTma
                                : std::min(row_alignment(problem.k), row_alignment(problem.v));
  if (config.output != OutputPath::Splits) {
    const bool in_vectors = !avoids_tma && row_alignment(problem.out) == 16 && problem.value_dim % 8 == 0;
    config.output = in_vectors ? OutputPath::Vectors : OutputPath::Elements;
  }
  kernel.parts = choose_parts(problem, config.packs_heads);
  return kernel;
}

ForwardChoice choose_forward(const core::AttentionProblem& problem, const Hardware& hardware,
                             const problem::Overrides& forced) {
  const core::Batch& batch = problem.batch;
  const Extent extent = typical_extent(batch);
  const int pack = choose_pack(problem, forced);

  ForwardKernel kernel;
  ForwardConfig& config = kernel.config;
  config.type = problem.q.type;
  config.head_dim = core::round_up(problem.head_dim, 16);
  config.value_dim = core::round_up(problem.value_dim, 16);
  config.packs_heads = pack > 1;
  config.scales_first = problem.scale.wide < 0x1p-60 || problem.scale.wide > 0x1p60;
  kernel.parts = choose_parts(problem, config.packs_heads);
  choose_tiles(kernel, extent.queries * pack, forced);

  const i64 head_groups = problem.heads / pack;
  const i64 typical_tiles = ceil_div<i64>(extent.queries * pack, config.tile_rows());
  const i64 unsplit_columns = head_groups * (batch.packed() ? 1 : batch.sequences);
  const i64 tiles_per_column =
      batch.packed() ? i64{batch.q_rows} * pack / config.tile_rows() + batch.sequences + 1
                     : typical_tiles;
  constexpr i64 kMostItems = (i64{1} << 31) - 1;
  const auto is_too_many = [&](i64 splits) {
    return unsplit_columns > kMostItems / tiles_per_column / splits;
  };
  const int splits = std::clamp(
      forced.find("splits").value_or(
          is_too_many(1) ? 1
                         : choose_splits(problem, config,
                                         typical_tiles * head_groups * batch.sequences, hardware)),
      1, 1024);
  if (is_too_many(splits)) {
    problem::fail("q has ", unsplit_columns, " x ", tiles_per_column,
                  " tiles of rows; one GPU call takes at most ", kMostItems);
  }
  if (splits > 1) {
    config.output = OutputPath::Splits;
  }

  const i64 columns = unsplit_columns * splits;
  const bool has_lengths = batch.packed() || batch.key_lengths.data != nullptr;
  const bool is_uneven = has_lengths || is_banded(problem.band, extent);
  const i64 section = forced.find("section").value_or(
      static_cast<int>(is_uneven ? std::min(choose_section(problem, pack, hardware), columns) : 1));
  const kernels::Schedule schedule = {
      .pack = pack,
      .splits = splits,
      .tiles_per_column = static_cast<core::u32>(tiles_per_column),
      .columns = static_cast<core::u32>(columns),
      .section_columns = static_cast<core::u32>(std::clamp(section, i64{1}, columns))};
  const unsigned blocks = std::min<unsigned>(schedule.items(), hardware.multiprocessors);
  return {.kernel = with_access_paths(kernel, problem, forced.find("gather").value_or(0) != 0),
          .schedule = schedule,
          .blocks = blocks,
          .claims_work = forced.find("claim").value_or(is_uneven && schedule.items() > blocks) != 0};
}

}  // namespace tilewise::cuda
