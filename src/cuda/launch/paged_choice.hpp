// Chooses the kernels of a paged call from its shapes: its lengths are known only to the GPU.
#pragma once

#include <optional>

#include "cuda/kernels/decode_config.hpp"
#include "cuda/kernels/parameters.hpp"
#include "cuda/launch/forward_choice.hpp"

namespace tilewise::cuda {

using DecodeKernel = KernelChoice<kernels::DecodeConfig>;

// In the order of their launches. A kernel that no sequence can need is left out.
struct PagedChoice {
  kernels::Routes routes;
  std::optional<DecodeKernel> decode;
  kernels::ShareSchedule decode_shares;
  unsigned decode_blocks = 0;
  std::optional<ForwardChoice> forward;
  kernels::ShareSchedule forward_shares;
  kernels::Division division;     // it has no teams if the two kernels run in turn
  kernels::PartialRows partials;  // only its sizes; it has no slots if nothing is to be joined
  bool joins_by_team = false;     // in a large batch, few sequences are cut
  kernels::JoinSchedule join;
};

// Addresses affect only how the kernels load and store, never the workspace they need.
PagedChoice choose_paged(const core::AttentionProblem& problem, const Hardware& hardware,
                         const problem::Overrides& forced);

}  // namespace tilewise::cuda
