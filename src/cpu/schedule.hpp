#pragma once

#include <span>
#include <vector>

#include "cpu/jobs.hpp"

namespace tilewise::cpu {

// Cuts the jobs of a forward call into blocks. Only their rows and heads depend on the thread
// count, and no result depends on those.
class Schedule {
 public:
  Schedule(const core::AttentionProblem& problem, std::span<const Job> jobs, int panel_rows,
           int threads);

  [[nodiscard]] const Tiling& tiling() const { return tiling_; }

  [[nodiscard]] const RowParts* parts() const { return parts_.data(); }
  [[nodiscard]] core::i64 record_count() const { return record_count_; }

  [[nodiscard]] core::i64 block_count() const { return blocks_before_.back(); }

  // The costliest jobs' come first, so that threads finish together.
  [[nodiscard]] Block block(core::i64 index) const;

 private:
  struct Cut {
    const Job* job = nullptr;
    int splits = 1;
    int first_part = 0;
    int tile_keys = 0;
    int block_rows = 0;  // at most
    int block_heads = 1;
    double block_cost = 0;
  };

  void cut_jobs(std::span<const Job> jobs, int threads);
  void number_parts();

  const core::AttentionProblem& problem_;
  int panel_rows_;
  Tiling tiling_;
  std::vector<Cut> cuts_;
  std::vector<RowParts> parts_;  // by sequence
  core::i64 record_count_ = 0;
  std::vector<core::i64> blocks_before_;  // each cut, and the end
};

}  // namespace tilewise::cpu
