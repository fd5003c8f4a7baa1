#pragma once

#include <span>
#include <vector>

#include "cpu/kernels.hpp"

namespace tilewise::cpu {

// Sequences and KV heads that must take turns, because they add to the same elements of a
// broadcast operand's gradient. Without one, a chain is one head of one sequence.
struct Chain {
  core::Range sequences;
  core::Range kv_heads;
  double work = 0;

  [[nodiscard]] core::i64 size() const { return core::i64{sequences.size()} * kv_heads.size(); }

  [[nodiscard]] HeadTask task(core::i64 link) const {
    return {.sequence = sequences.begin + static_cast<int>(link / kv_heads.size()),
            .kv_head = kv_heads.begin + static_cast<int>(link % kv_heads.size())};
  }
};

// Cuts a backward call into tasks. The order of every sum is fixed here, whichever thread runs
// what.
class BackwardSchedule {
 public:
  BackwardSchedule(const BackwardCall& call, int panel_rows, int threads);

  // Those that would leave threads idle are cut into shares. Both lists start with the most work.
  [[nodiscard]] std::span<const Chain> shared() const { return {chains_.data(), shared_count_}; }
  [[nodiscard]] std::span<const Chain> whole() const {
    return std::span(chains_).subspan(shared_count_);
  }

  [[nodiscard]] int shares() const { return shares_; }

 private:
  std::vector<Chain> chains_;
  std::size_t shared_count_ = 0;
  int shares_ = 1;
};

// With its block and tile sizes chosen.
BackwardCall tiled_call(const core::BackwardProblem& problem, int panel_rows);

}  // namespace tilewise::cpu
