// Where items that each do a part of a tile of keys' work leave their shares of dK and dV.
#pragma once

#include <cstddef>

#include "cuda/kernels/backward_parameters.hpp"

namespace tilewise::cuda {

class KeyShares {
 public:
  KeyShares(const core::BackwardProblem& problem, int count);

  [[nodiscard]] std::size_t workspace_bytes() const { return dk_bytes_ + dv_bytes_; }

  // The problem as the passes see it.
  [[nodiscard]] core::BackwardProblem with_shares(core::BackwardProblem problem,
                                                  std::byte* workspace) const;

  // For the finishing kernel, whose blocks have that many threads.
  [[nodiscard]] kernels::ShareSums sums(const core::BackwardProblem& problem, std::byte* workspace,
                                        int threads) const;

 private:
  int count_;
  std::size_t dk_bytes_;
  std::size_t dv_bytes_;
};

}  // namespace tilewise::cuda
