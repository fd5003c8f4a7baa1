// Fits the tiles of each schedule's forward kernel to the registers and the shared memory.
#pragma once

#include "cuda/launch/forward_choice.hpp"

namespace tilewise::cuda {

struct ForwardRequest {
  const core::AttentionProblem& problem;
  const Hardware& hardware;
  const problem::Overrides& forced;
  kernels::ForwardShape shape;  // with no tile, loaders or output yet
  std::vector<PartChoice> parts;
  int pack = 1;
  core::i64 rows = 0;  // of a typical sequence; with shares, the most that a tile need hold
};

// `unit_rows` is as in Schedule.
Grid forward_grid(const ForwardRequest& request, int tile_rows, int splits, int unit_rows);

// The most splits whose blocks all run at once, and that each have so many tiles of keys.
int most_splits(const ForwardRequest& request, int tile_rows, int tile_columns, int resident_blocks,
                int fewest_tiles);

namespace sm80 {
KernelChoice<kernels::sm80::ForwardConfig> fit_forward(ForwardRequest request);
int resident_blocks(const KernelChoice<kernels::sm80::ForwardConfig>& kernel,
                    const Hardware& hardware);
}  // namespace sm80

namespace sm90 {
struct TimedKernel {
  KernelChoice<kernels::sm90::ForwardConfig> kernel;
  int splits = 1;
  double time = 0;

  // Foreseen times are rough, so a near tie goes to the more usual kernel.
  [[nodiscard]] bool beats(const TimedKernel& usual) const { return time < 0.99 * usual.time; }
};

TimedKernel fit_forward(const ForwardRequest& request);

// Makes room for TMA to store the output, if it can. The output's path has been chosen.
void stage_output(KernelChoice<kernels::sm90::ForwardConfig>& kernel,
                  const core::AttentionProblem& problem);
}  // namespace sm90

}  // namespace tilewise::cuda
