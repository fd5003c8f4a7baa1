#pragma once

#include <vector>

#include "cuda/driver/gpu.hpp"
#include "cuda/kernels/tile_lists.hpp"

namespace tilewise::cuda {

// Lists the tiles that the passes of a sparse call visit, in a stretch of its workspace.
class TileListing {
 public:
  TileListing(const core::AttentionProblem& problem, const Gpu& gpu);

  void add_pass(const core::AttentionProblem& problem, kernels::Side side,
                const kernels::Schedule& schedule, int tile_rows, int tile_columns);

  [[nodiscard]] std::size_t workspace_bytes() const { return workspace_bytes_; }

  void launch(core::AttentionProblem problem, std::byte* workspace, void* stream) const;

  // Passes are counted as they were added.
  [[nodiscard]] kernels::TileLists lists(std::size_t pass, std::byte* workspace) const;

 private:
  struct Pass {
    const Kernel* kernel;
    kernels::Schedule schedule;
    int tile_rows;
    int tile_columns;
    int stride;
    std::size_t offset;
  };

  const Gpu* gpu_;
  const Kernel* order_;
  const Kernel* summarize_ = nullptr;
  std::vector<Pass> passes_;
  std::size_t workspace_bytes_ = 0;
};

}  // namespace tilewise::cuda
