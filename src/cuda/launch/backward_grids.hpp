// The ways in which backward's passes may share out their items.
#pragma once

#include <vector>

#include "cuda/launch/backward_choice.hpp"

namespace tilewise::cuda {

// With up to so many keys for a query, moving dQ's sums would take as long as the products.
inline constexpr int kFewKeys = 576;

// A window is not counted: its tiles of keys still wait for each other all along the sequence.
core::i64 usual_keys_seen(const core::AttentionProblem& problem);

// Whole tiles of keys may be too few to fill the GPU evenly, and whole groups may overflow L2.
// One for each number of shares, from the fewest.
std::vector<KeyCuts> cuts_to_try(const BackwardKernel& kernel, bool may_split,
                                 const core::AttentionProblem& problem, const Hardware& hardware,
                                 const problem::Overrides& forced);

Grid key_grid(const BackwardKernel& kernel, const KeyCuts& cuts,
              const core::AttentionProblem& problem, const Hardware& hardware,
              const problem::Overrides& forced);

Grid query_grid(const BackwardKernel& kernel, const BackwardChoice& choice,
                const core::BackwardProblem& problem, const Hardware& hardware);

// Where items are few, the last section's long ones may start too late, which can cost more than
// misses do. Doubles the sections of the key-major passes, or is false if that cannot pay.
bool widen_sections(BackwardChoice& choice, const core::AttentionProblem& problem,
                    const Hardware& hardware);

}  // namespace tilewise::cuda
