#include "cuda/launch/backward_tiles.hpp"

#include <algorithm>

namespace tilewise::cuda::sm90 {
namespace {

using kernels::sm90::BackwardConfig;
using kernels::sm90::kSharedMemoryBytes;
using Choice = KernelChoice<BackwardConfig>;

// Of a consumer's 240 registers, those that tiles may take.
constexpr int kTileRegisters = 208;

bool fits(const Choice& kernel, const PassRequest& request) {
  const BackwardConfig& config = kernel.config;
  return request.registers(config.differentiates, config.tile_columns, config.summed_columns()) <=
             kTileRegisters &&
         kernel.shared_bytes() <= kSharedMemoryBytes;
}

void narrow_to_fit(Choice& kernel, const PassRequest& request) {
  int& columns = kernel.config.tile_columns;
  columns = request.most_columns();
  while (columns > 16 && !fits(kernel, request)) {
    columns -= 16;
  }
  // Beside wide tiles of queries, the last few registers go to their arrays.
  if (kernel.config.key_major && columns > 64 &&
      request.registers(kernel.config.differentiates, columns, kernel.config.summed_columns()) ==
          kTileRegisters) {
    columns -= 16;
  }
  // Sequences and their tiles of rows are most often multiples of these.
  columns = fit_to_blocks(columns >= 64 ? columns / 32 * 32 : columns, request.block_columns);
}

// Spends the shared memory that is left, on what hides most latency first.
Choice with_stages(Choice kernel) {
  BackwardConfig& config = kernel.config;
  for (int* stages : {&config.column_value_stages, &config.row_stages, &config.row_value_stages,
                      &config.column_stages, &config.column_value_stages}) {
    ++*stages;
    if (kernel.shared_bytes() > kSharedMemoryBytes) {
      --*stages;
      break;
    }
  }
  return kernel;
}

bool is_plain(const Choice& kernel) { return kernel.parts.empty() && !kernel.config.listed; }

// A producer that gathers keeps more registers for itself.
int registers_left(const BackwardConfig& config, const PassRequest& request, int summed_columns) {
  return kTileRegisters - (config.granule == tile::kByTma ? 0 : 8) -
         request.registers(true, config.tile_columns, summed_columns);
}

// A product with 64 columns takes all of shared memory's bandwidth, so the registers that are left
// hold what they can of K and V. A column takes a quarter of a register.
void hold_rows(Choice& kernel, const PassRequest& request) {
  BackwardConfig& config = kernel.config;
  if (is_plain(kernel) && config.tile_columns == 64) {
    const int left = registers_left(config, request, config.summed_columns());
    config.held_columns = std::clamp(left / 8 * 16, 0, 64);
  }
}

Choice paired(Choice kernel, const PassRequest& request) {
  BackwardConfig& config = kernel.config;
  config.is_paired = true;
  config.column_value_stages = 2;
  // Each warpgroup holds only one of K and V, and has less to keep track of.
  const int left = registers_left(config, request, std::max(config.head_dim, config.value_dim)) +
                   (config.writes_shares ? 12 : 16);
  config.held_columns = left / 4 * 16;
  return kernel;
}

Choice only_dv(Choice kernel) {
  kernel.config.differentiates = kernel.config.writes_rows = false;
  kernel.config.writes_dv = true;
  for (PartChoice& part : kernel.parts) {
    part.config.gradient = tile::GradientPath::None;
    part.config.gradient_in_vectors = false;
  }
  return kernel;
}

Choice with_staging(Choice kernel, const PassRequest& request) {
  BackwardConfig& config = kernel.config;
  if (request.tma_can_store && !config.writes_shares) {
    config.staged_panels =
        core::ceil_div(std::max(config.head_dim, config.value_dim), tile::kPanelColumns);
    while (config.staged_panels > 0 && kernel.shared_bytes() > kSharedMemoryBytes) {
      --config.staged_panels;
    }
    config.stores_with_tma = config.staged_panels > 0;
  }
  return kernel;
}

std::vector<BackwardKernel> with_twins(Choice kernel, const PassRequest& request) {
  BackwardConfig& config = kernel.config;
  if (!is_plain(kernel) || !config.writes_rows || !config.writes_dv || config.is_ordered ||
      std::max(config.head_dim, config.value_dim) > 192) {
    return {};
  }
  config.tile_columns = 64;
  config.stores_with_tma = request.tma_can_store && !config.writes_shares;
  config.staged_panels = config.stores_with_tma ? 1 : 0;
  config.is_paired = true;
  config.column_value_stages = 2;
  config.held_columns = config.granule == tile::kByTma ? 192 : 128;
  return {BackwardKernel(kernel)};
}

}  // namespace

std::vector<BackwardKernel> fit_pass(const PassRequest& request) {
  Choice kernel = {{request.shape}, request.parts};
  BackwardConfig& config = kernel.config;
  if (config.adds_dq) {
    config.is_ordered = request.is_ordered;
    config.stores_with_tma = request.tma_can_store;
    config.tile_columns = config.head_dim <= 64 ? 128 : 64;
    if (config.head_dim > 128 || !fits(kernel, request)) {
      return with_twins(kernel, request);
    }
    hold_rows(kernel, request);
    return {BackwardKernel(with_stages(kernel))};
  }
  config.tile_columns = 64;
  if (is_plain(kernel) && config.writes_rows && config.writes_dv &&
      request.forced.flag("paired", !fits(kernel, request))) {
    return {BackwardKernel(with_staging(paired(kernel, request), request))};
  }
  config.tile_columns = 32;
  const bool takes_two = config.writes_rows && config.writes_dv && !fits(kernel, request);
  config.writes_dv = config.writes_dv && !takes_two;
  narrow_to_fit(kernel, request);
  if (takes_two) {
    return {BackwardKernel(with_stages(kernel)), BackwardKernel(with_stages(only_dv(kernel)))};
  }
  return {BackwardKernel(with_staging(with_stages(kernel), request))};
}

}  // namespace tilewise::cuda::sm90
