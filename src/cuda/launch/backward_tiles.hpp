// Fits the tiles of each schedule's backward kernel to the registers and the shared memory.
#pragma once

#include "cuda/launch/backward_choice.hpp"

namespace tilewise::cuda {

struct PassRequest {
  const Hardware& hardware;
  const problem::Overrides& forced;
  kernels::BackwardShape shape;  // with no tile yet
  std::vector<PartChoice> parts;
  bool keeps_scores = false;  // a part's derivative needs the scores that it was given
  int block_columns = 0;
  bool is_ordered = false;
  bool tma_can_store = false;  // every gradient

  // For each of a warp's tiles of 16 rows, which has this many columns of scores and of gradients.
  [[nodiscard]] int registers(bool differentiates, int score_columns, int summed_columns) const {
    const int score_tiles = !differentiates ? 1 : keeps_scores ? 3 : 2;
    const int for_parts = 8 * core::lesser(static_cast<int>(parts.size()), 3);
    return (summed_columns + score_tiles * score_columns) / 2 + for_parts;
  }

  [[nodiscard]] int most_columns() const {
    const int most = forced.find(shape.key_major ? "dk_columns" : "dq_columns").value_or(128);
    return fit_to_blocks(core::clamped(most / 16 * 16, 16, 128), block_columns);
  }
};

// Each gives kernels with equal tiles of columns: none if they cannot add up dQ as was asked, and
// two if dK and dV need a pass each.

namespace sm80 {
std::vector<BackwardKernel> fit_pass(const PassRequest& request);
}  // namespace sm80

namespace sm90 {
std::vector<BackwardKernel> fit_pass(const PassRequest& request);
}  // namespace sm90

}  // namespace tilewise::cuda
