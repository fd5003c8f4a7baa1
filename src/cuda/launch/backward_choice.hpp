// Chooses the passes of a backward call and their schedules. Needs no GPU.
#pragma once

#include "cuda/kernels/sm80/backward_config.hpp"
#include "cuda/kernels/sm90/backward_config.hpp"
#include "cuda/launch/planning.hpp"

namespace tilewise::cuda {

using BackwardKernel = ScheduledKernel<kernels::BackwardShape, kernels::sm80::BackwardConfig,
                                       kernels::sm90::BackwardConfig>;

inline bool is_ordered(const BackwardKernel& kernel) {
  return kernel.on_hopper() != nullptr && kernel.on_hopper()->is_ordered;
}

inline bool finishes_dq(const BackwardKernel& kernel) {
  return kernel.on_hopper() != nullptr && kernel.on_hopper()->finishes_dq();
}

inline int blocks_per_item(const BackwardKernel& kernel) {
  return kernel.on_hopper() != nullptr && kernel.on_hopper()->has_twins() ? 2 : 1;
}

struct BackwardPass {
  BackwardKernel kernel;
  Grid grid;
};

// How the gradient of one enabled part's tensor is made.
struct PartGradient {
  tile::GradientPath path = tile::GradientPath::None;
  kernels::Side side = kernels::Side::Queries;
  bool from_pass = true;   // or, for an extra logit, from the kernel that prepares the queries
  bool in_slices = false;  // how Add's sums lie: see tile/slices.cuh
};

// How the work of a tile of keys is cut into items, which each leave a share of dK and dV.
struct KeyCuts {
  int group_parts = 1;  // of a KV head's query heads
  int splits = 1;       // of the queries

  [[nodiscard]] int shares() const { return group_parts * splits; }
};

struct BackwardChoice {
  std::vector<BackwardPass> passes;
  std::vector<PartGradient> part_gradients;  // one for each enabled part, in order
  kernels::Schedule query_tiles;
  int query_tile_rows = 0;
  int dq_slices = 0;  // in a tile of queries; none unless the key-major pass adds up dQ
  KeyCuts cuts;
  bool reads_vectors = false;   // of O and dO, when queries are prepared
  bool stores_vectors = false;  // of dQ, dK and dV
  kernels::Relay relay;         // with no flags yet

  [[nodiscard]] bool is_relayed() const { return relay.spare_blocks > 0; }
  [[nodiscard]] bool adds_in_order() const {
    return !passes.empty() && is_ordered(passes.front().kernel);
  }
  // Whether a kernel of its own must round dQ's sums.
  [[nodiscard]] bool leaves_sums() const {
    return dq_slices > 0 && (passes.empty() || !finishes_dq(passes.front().kernel));
  }
  [[nodiscard]] bool needs_finishing() const { return leaves_sums() || cuts.shares() > 1; }
};

// The problem has rows. Addresses affect only how kernels load and store, never the workspace.
BackwardChoice choose_backward(const core::BackwardProblem& problem, const Hardware& hardware,
                               const problem::Overrides& forced);

inline bool sums_over_batches(const core::Strided& gradient, const core::Batch& batch) {
  return gradient.batch_stride == 0 && !batch.packed() && batch.sequences > 1;
}

// Calls visit(part, destination of its gradient, index among the enabled parts).
template <class Visitor>
void for_each_part_gradient(const core::BackwardProblem& problem, const Visitor& visit) {
  std::size_t index = 0;
  problem.forward.features.for_each_enabled([&]<class Part>(const Part& part) {
    if (const core::Strided& destination = problem.d_features.of<Part>();
        destination.data != nullptr) {
      visit(part, destination, index);
    }
    ++index;
  });
}

}  // namespace tilewise::cuda
