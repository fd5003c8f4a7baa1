#include "cuda/launch/backward_tiles.hpp"

#include <algorithm>
#include <array>
#include <optional>
#include <stdexcept>

namespace tilewise::cuda::sm80 {
namespace {

using kernels::sm80::BackwardConfig;
using kernels::sm80::WarpGrid;
using Choice = KernelChoice<BackwardConfig>;

// Of a thread's 255 registers, those that tiles may take. FP32's operands need more of the rest.
int tile_registers(const BackwardConfig& config) {
  return config.type == core::Element::Float32 ? 160 : 192;
}

// From fastest to smallest. The first ones read shared memory least for their products.
constexpr std::array<WarpGrid, 8> kGrids = {{{.row_tiles = 2, .groups = 4, .parts = 1},
                                             {.row_tiles = 2, .groups = 4, .parts = 2},
                                             {.row_tiles = 2, .groups = 2, .parts = 4},
                                             {.row_tiles = 1, .groups = 8, .parts = 1},
                                             {.row_tiles = 1, .groups = 4, .parts = 2},
                                             {.row_tiles = 1, .groups = 2, .parts = 4},
                                             {.row_tiles = 1, .groups = 1, .parts = 4},
                                             {.groups = 2, .parts = 4, .rows_stay_global = true}}};

// The widest tile of columns that fits.
std::optional<Choice> fit_grid(const PassRequest& request, const WarpGrid& grid,
                               int least_columns) {
  Choice kernel = {{request.shape, grid}, request.parts};
  BackwardConfig& config = kernel.config;
  config.head_dim = core::round_up(config.head_dim, 16 * grid.parts);
  config.value_dim = core::round_up(config.value_dim, 16 * grid.parts);
  // Such a sum is kept by one warp.
  const bool sums_rows = std::ranges::any_of(kernel.parts, [](const PartChoice& part) {
    return part.config.gradient == tile::GradientPath::RowSums;
  });
  // A block of four warps must leave room for another.
  const int blocks = grid.warps() == 4 && grid.parts == 1 ? 2 : 1;
  const int most_columns = is_heavy(kernel.parts) ? 32 * grid.parts : 128;
  for (int columns = 128; columns >= least_columns; columns /= 2) {
    config.tile_columns = columns;
    config.score_parts = sums_rows ? 1 : std::min(grid.parts, columns / 16);
    const int registers = request.registers(config.differentiates, config.score_columns(),
                                            config.summed_columns() / grid.parts) +
                          (config.key_major ? 0 : 2 * kernels::kQueryArrays);
    const bool is_last_resort = columns == 16 && grid.row_tiles == 1 && grid.parts == 4;
    if (columns > std::min(request.most_columns(), most_columns) ||
        (grid.row_tiles * registers > tile_registers(config) && !is_last_resort)) {
      continue;
    }
    // dQ hides the loads as well as a second stage does.
    const int stages = request.forced.find("stages").value_or(config.adds_dq ? 1 : 2);
    for (config.stages = std::clamp(stages, 1, 2); config.stages > 0; --config.stages) {
      if (request.hardware.blocks_fitting(kernel.shared_bytes()) >= blocks) {
        return kernel;
      }
    }
  }
  return std::nullopt;
}

}  // namespace

std::vector<BackwardKernel> fit_pass(const PassRequest& request) {
  const std::size_t first = request.forced.find("grid").value_or(0);
  for (std::size_t index = std::min(first, kGrids.size() - 2); index < kGrids.size(); ++index) {
    const WarpGrid& grid = kGrids.at(index);
    // With fewer keys in a block, its additions to dQ cost more than two more products.
    if (request.shape.adds_dq && grid.kept_rows() < 64) {
      return {};
    }
    if (grid.row_tiles > 1 && is_heavy(request.parts)) {
      continue;
    }
    const int least_columns = grid.tile_rows() <= 32 ? 16 : std::min(32, request.most_columns());
    if (auto kernel = fit_grid(request, grid, least_columns)) {
      return {BackwardKernel(std::move(*kernel))};
    }
  }
  throw std::logic_error("no backward kernel fits");
}

}  // namespace tilewise::cuda::sm80
