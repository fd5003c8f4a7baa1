#pragma once

#include <vector>

#include "cpu/kernels.hpp"

namespace tilewise::cpu {

// Cuts a forward call into blocks. Only their size depends on the thread count, and no result
// depends on their size.
class Schedule {
 public:
  Schedule(const core::AttentionProblem& problem, int panel_rows, int threads);

  [[nodiscard]] const Tiling& tiling() const { return tiling_; }

  // Splits are not counted.
  [[nodiscard]] core::i64 block_count() const { return blocks_before_.back(); }

  [[nodiscard]] Block block(core::i64 index, int split = 0) const;

 private:
  const core::AttentionProblem& problem_;
  Tiling tiling_;
  std::vector<core::i64> blocks_before_;  // each sequence, and the end
};

}  // namespace tilewise::cpu
