// Works out which kernels could give a backward call its gradients.
#pragma once

#include <vector>

#include "cuda/launch/backward_choice.hpp"

namespace tilewise::cuda {

// A key-major pass that adds up dQ takes five products. Two passes take seven, but have more
// items, and no sums.
enum class DqPath : core::u8 { AnyOrder, InOrder, OwnPass };

class PassFitter {
 public:
  PassFitter(const core::BackwardProblem& problem, const Hardware& hardware,
             const problem::Overrides& forced);

  // What is the same for every choice of passes.
  [[nodiscard]] const BackwardChoice& without_passes() const { return choice_; }

  // In their order. None if no kernel can add up dQ that way.
  [[nodiscard]] std::vector<BackwardKernel> kernels_for(DqPath path, bool writes_shares) const;

  [[nodiscard]] bool wants_keys() const;
  [[nodiscard]] bool has_part_gradient(kernels::Side side) const;

 private:
  [[nodiscard]] std::vector<BackwardKernel> fit(kernels::Side side, DqPath path,
                                                bool writes_shares) const;

  const core::BackwardProblem& problem_;
  const core::AttentionProblem& forward_;
  const Hardware& hardware_;
  const problem::Overrides& forced_;
  bool keeps_scores_ = false;
  BackwardChoice choice_;
};

}  // namespace tilewise::cuda
