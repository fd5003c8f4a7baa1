// Chooses the forward kernel and its schedule for a problem. Needs no GPU.
#pragma once

#include <vector>

#include "cuda/kernels/schedule.hpp"
#include "cuda/kernels/sm90/forward_config.hpp"
#include "cuda/tile/operand_config.hpp"
#include "problem/overrides.hpp"

namespace tilewise::cuda {

struct Hardware {
  int multiprocessors = 0;
  core::i64 l2_bytes = 0;
};

struct PartChoice {
  const char* name = nullptr;
  tile::OperandConfig operand;
};

struct ForwardKernel {
  kernels::sm90::ForwardConfig config;
  std::vector<PartChoice> parts;

  [[nodiscard]] int shared_bytes() const;
};

struct ForwardChoice {
  ForwardKernel kernel;
  kernels::Schedule schedule;
  unsigned blocks = 0;
  bool claims_work = false;  // from a counter, since the items' costs cannot be foreseen
};

ForwardChoice choose_forward(const core::AttentionProblem& problem, const Hardware& hardware,
                             const problem::Overrides& forced);

// The only part of the choice that depends on the tensors' addresses.
ForwardKernel with_access_paths(ForwardKernel kernel, const core::AttentionProblem& problem,
                                bool avoids_tma);

}  // namespace tilewise::cuda
