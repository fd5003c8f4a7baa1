// The steps around the backward passes that make the gradients of biases, slopes and sinks.
#pragma once

#include <cstddef>

#include "cuda/driver/gpu.hpp"
#include "cuda/kernels/backward_parameters.hpp"
#include "cuda/launch/backward_choice.hpp"

namespace tilewise::cuda {

class PartGradients {
 public:
  // Where kernels write what they find.
  struct Targets {
    core::Features::Gradients of_passes;
    core::Strided of_extra_logit;
  };

  PartGradients(const core::BackwardProblem& problem, std::vector<PartGradient> routes,
                const Gpu& gpu);

  [[nodiscard]] std::size_t workspace_bytes() const { return workspace_bytes_; }

  // Clears what the passes add to, or may leave unwritten.
  Targets begin(const core::BackwardProblem& problem, std::byte* workspace, void* stream) const;

  void finish(const core::BackwardProblem& problem, std::byte* workspace, void* stream) const;

 private:
  [[nodiscard]] core::Strided shares(const core::BackwardProblem& problem,
                                     const core::Strided& destination, std::size_t index,
                                     std::byte* workspace) const;

  const Gpu* gpu_;
  std::vector<PartGradient> routes_;
  std::vector<std::size_t> offsets_;
  std::size_t workspace_bytes_ = 0;
  const Kernel* sum_ = nullptr;
  const Kernel* round_ = nullptr;
};

// Zeroes every gradient that is wanted: all there is to do for a call with no queries.
void clear_gradients(const core::BackwardProblem& problem, const Gpu& gpu, void* stream);

}  // namespace tilewise::cuda
