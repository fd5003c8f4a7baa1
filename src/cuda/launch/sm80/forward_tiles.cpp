#include "cuda/launch/forward_tiles.hpp"

#include <algorithm>

#include "cuda/launch/row_map.hpp"

namespace tilewise::cuda::sm80 {
namespace {

using kernels::sm80::ForwardConfig;
using Choice = KernelChoice<ForwardConfig>;

constexpr int kWidestOutput = 256;  // that one warp's registers hold
constexpr int kWarpsAtOnce = 8;     // with 255 registers a thread

// The most keys whose scores fit in registers beside the output.
int widest_tile(const Choice& kernel) {
  const ForwardConfig& config = kernel.config;
  const int output = config.value_dim / config.parts;
  if (config.type == core::Element::Float32) {
    return output > 128 ? 16 : output > 64 || !kernel.parts.empty() ? 32 : 64;
  }
  if (!kernel.parts.empty()) {
    return output > 128 ? 32 : 64;
  }
  return output <= 64 && config.head_dim <= 64 && !config.paged ? 128 : 64;
}

void choose_largest(Choice& kernel, const problem::Overrides& forced) {
  ForwardConfig& config = kernel.config;
  config.parts = config.value_dim > kWidestOutput ? 2 : 1;
  config.value_dim = core::round_up(config.value_dim, 16 * config.parts);
  // FP32 is bound by its three products, not by shared memory.
  const bool pairs = config.type != core::Element::Float32 && !is_heavy(kernel.parts);
  const int paired_up_to = !pairs ? 0 : kernel.parts.empty() && !config.paged ? 128 : 64;
  config.row_tiles =
      std::clamp(forced.find("row_tiles").value_or(config.value_dim <= paired_up_to ? 2 : 1), 1, 2);
  config.tile_columns =
      std::clamp(forced.find("tile_keys").value_or(widest_tile(kernel)) / 16 * 16, 16, 128);
}

void shrink(ForwardConfig& config) {
  if (config.tile_columns > 32) {
    config.tile_columns = config.tile_columns > 64 ? 64 : 32;
  } else if (config.row_tiles > 1) {
    config.row_tiles = 1;
  } else if (config.tile_columns > 16) {
    config.tile_columns = 16;
  } else if (config.type == core::Element::Float32 && !config.rows_stay_global) {
    config.rows_stay_global = true;
  } else {
    config.groups /= 2;
  }
}

}  // namespace

// Keys are cut at places that do not depend on the number of rows, as batch invariance needs.
Choice fit_forward(ForwardRequest request) {
  const core::AttentionProblem& problem = request.problem;
  Choice kernel = {{request.shape, {}}, std::move(request.parts)};
  ForwardConfig& config = kernel.config;
  const auto fitting = [&] { return request.hardware.blocks_fitting(kernel.shared_bytes()); };
  choose_largest(kernel, request.forced);
  config.tile_columns = fit_to_blocks(config.tile_columns, problem.blocks.block_keys);
  // Cards with little shared memory have slow products, beside which the widest tile saves nothing.
  // On an A100 it spills a register with NVRTC 13.2.
  const bool stays_wide = fitting() >= 3 && request.hardware.architecture >= kHopper;
  if (config.tile_columns > 64 && !stays_wide && !request.forced.find("tile_keys")) {
    shrink(config);
  }
  while (fitting() == 0) {
    shrink(config);
  }

  // Two blocks hide each other's waits. Where only one fits, it takes all the warps if it can.
  if (request.rows <= config.tile_rows() / 2) {
    config.row_tiles = 1;
  } else if (request.rows > config.tile_rows() && config.warps() < kWarpsAtOnce &&
             request.forced.flag("tall", fitting() == 1)) {
    config.groups *= 2;
    config.groups /= fitting() == 0 ? 2 : 1;
  }
  config.q_granule = granule_for({{problem.q, problem.batch.q_rows, problem.head_dim}}, true);
  config.kv_granule = kv_granule_for(problem, problem.batch.k_rows, true);
  return kernel;
}

int resident_blocks(const Choice& kernel, const Hardware& hardware) {
  return hardware.multiprocessors * std::min(hardware.blocks_fitting(kernel.shared_bytes()),
                                             std::max(kWarpsAtOnce / kernel.config.warps(), 1));
}

}  // namespace tilewise::cuda::sm80
