// Quantises a call's inputs into its workspace, and turns it into a call on FP8.
#pragma once

#include <cstddef>

#include "cuda/kernels/quantize_parameters.hpp"

namespace tilewise::cuda {

class Quantization {
 public:
  explicit Quantization(const core::AttentionProblem& problem);

  [[nodiscard]] const kernels::QuantizeConfig& config() const { return config_; }
  [[nodiscard]] std::size_t workspace_bytes() const { return end_; }
  [[nodiscard]] unsigned blocks() const { return query_blocks_.items() + 2 * key_blocks_.items(); }

  // Planning may give no workspace.
  [[nodiscard]] kernels::QuantizeParameters parameters(const core::AttentionProblem& problem,
                                                       void* workspace = nullptr) const;

 private:
  kernels::QuantizeConfig config_;
  kernels::Schedule query_blocks_, key_blocks_;
  // Where each array starts; Q's does at 0.
  std::size_t k_ = 0, v_ = 0, query_scales_ = 0, key_scales_ = 0, end_ = 0;
};

// The call that follows the kernel.
core::AttentionProblem quantized(const kernels::QuantizeParameters& parameters);

}  // namespace tilewise::cuda
