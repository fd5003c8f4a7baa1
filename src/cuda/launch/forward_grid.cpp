// How the forward kernel of either schedule shares out its items.
#include <algorithm>

#include "cuda/launch/forward_tiles.hpp"

namespace tilewise::cuda {

using core::ceil_div;
using core::i64;

Grid forward_grid(const ForwardRequest& request, int tile_rows, int splits, int unit_rows) {
  const core::AttentionProblem& problem = request.problem;
  kernels::Schedule schedule = {.head_step = request.pack,
                                .pack = request.pack,
                                .splits = splits,
                                .heads_per_kv_head = problem.group_size(),
                                .unit_rows = unit_rows};
  const bool has_short_tiles =
      schedule.rows_left_out(problem.batch.q_rows * request.pack, tile_rows) > 0;
  if (request.shape.takes_tiles) {
    schedule = count_items(schedule, problem, kernels::Side::Queries, tile_rows);
  }
  const i64 kv_bytes = typical_extent(problem.batch).keys * (problem.head_dim + problem.value_dim) *
                       core::size_of(request.shape.type);
  return choose_grid(schedule, problem, kv_bytes, problem.group_size() / request.pack,
                     request.hardware, has_short_tiles);
}

int most_splits(const ForwardRequest& request, int tile_rows, int tile_columns, int resident_blocks,
                int fewest_tiles) {
  const core::AttentionProblem& problem = request.problem;
  const Extent extent = typical_extent(problem.batch);
  const i64 band_keys = i64{problem.band.left} + problem.band.right + tile_rows;
  const i64 key_tiles = ceil_div<i64>(std::min(extent.keys, band_keys), tile_columns);
  if (key_tiles <= 2 * fewest_tiles) {
    return 1;
  }
  const i64 blocks_per_tile = resident_blocks / (problem.heads / request.pack) /
                              problem.batch.sequences /
                              ceil_div<i64>(extent.queries * request.pack, tile_rows);
  return static_cast<int>(std::clamp(blocks_per_tile, i64{1}, key_tiles / fewest_tiles));
}

}  // namespace tilewise::cuda
