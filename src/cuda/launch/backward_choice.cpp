#include "cuda/launch/backward_choice.hpp"

#include <algorithm>
#include <limits>
#include <optional>

#include "cuda/launch/backward_fitter.hpp"
#include "cuda/launch/backward_grids.hpp"
#include "cuda/launch/backward_times.hpp"
#include "cuda/launch/relay_choice.hpp"

namespace tilewise::cuda {
namespace {

using core::i64;
using kernels::Side;

constexpr int kMostQueryTileRows = 128;

class Planner {
 public:
  Planner(const core::BackwardProblem& problem, const Hardware& hardware,
          const problem::Overrides& forced)
      : problem_(problem),
        forward_(problem.forward),
        hardware_(hardware),
        forced_(forced),
        fitter_(problem, hardware, forced) {}

  [[nodiscard]] BackwardChoice choose() const {
    Timed best;
    for (const DqPath path : paths_to_try()) {
      try_cuts(path, best);
    }
    return std::move(best.choice);
  }

 private:
  struct Timed {
    BackwardChoice choice;
    double time = std::numeric_limits<double>::infinity();

    // Foreseen times are rough, so a near tie goes to the simpler choice, which comes first.
    [[nodiscard]] bool loses_to(double other) const { return other < 0.99 * time; }
  };

  [[nodiscard]] std::vector<DqPath> paths_to_try() const {
    const std::optional<int> ordered = forced_.find("ordered");
    const std::optional<int> fused = forced_.find("fused");
    const bool is_ordered = may_order() && forced_.flag("ordered", needs_order());
    const DqPath usual = is_ordered ? DqPath::InOrder : DqPath::AnyOrder;
    const std::vector<BackwardKernel> kernels = fitter_.kernels_for(usual, false);
    if (kernels.empty() || (problem_.deterministic && !is_ordered) ||
        !forced_.flag("fused", fills_its_sums(kernels.front()))) {
      return {DqPath::OwnPass};
    }
    std::vector<DqPath> paths = {usual};
    if (!is_ordered && !ordered && may_order() && order_may_pay()) {
      paths.push_back(DqPath::InOrder);
    }
    // The times are those of plain kernels on Hopper.
    if (!fused && !ordered && hardware_.takes_hopper_schedule(forward_) && is_plain() &&
        !is_listed(forward_)) {
      paths.push_back(DqPath::OwnPass);
    }
    return paths;
  }

  // They are padded to whole tiles, which short sequences would leave mostly empty.
  [[nodiscard]] bool fills_its_sums(const BackwardKernel& kernel) const {
    return 2 * typical_extent(forward_.batch).queries >= kernel.shape().tile_columns;
  }

  [[nodiscard]] bool is_plain() const { return fitter_.without_passes().part_gradients.empty(); }

  void try_cuts(DqPath path, Timed& best) const {
    const std::vector<BackwardKernel> whole = fitter_.kernels_for(path, false);
    if (whole.empty() && path != DqPath::OwnPass) {
      return;
    }
    const LeastTime least(with_grids(whole, {}), forward_, hardware_);
    std::vector<BackwardKernel> sharing;
    for (const KeyCuts& cuts :
         fitter_.wants_keys()
             ? cuts_to_try(whole.front(), may_split(whole.front()), forward_, hardware_, forced_)
             : std::vector<KeyCuts>(1)) {
      if (!best.loses_to(least.with(cuts))) {
        return;
      }
      if (cuts.shares() > 1 && sharing.empty()) {
        sharing = fitter_.kernels_for(path, true);
      }
      try_sections(with_grids(cuts.shares() > 1 ? sharing : whole, cuts), best);
    }
  }

  void try_sections(BackwardChoice choice, Timed& best) const {
    do {
      BackwardChoice relayed = choice;
      add_relay(relayed, forward_, hardware_, forced_);
      if (const double time = time_of(relayed, forward_, hardware_); best.loses_to(time)) {
        best = {std::move(relayed), time};
      }
    } while (widen_sections(choice, forward_, hardware_));
  }

  // Splits would mix up an order, lists, and the sums that a part keeps for each key.
  [[nodiscard]] bool may_split(const BackwardKernel& kernel) const {
    return kernel.on_hopper() != nullptr && !is_ordered(kernel) && !kernel.shape().listed &&
           !fitter_.has_part_gradient(Side::Keys);
  }

  [[nodiscard]] BackwardChoice with_grids(const std::vector<BackwardKernel>& kernels,
                                          const KeyCuts& cuts) const {
    BackwardChoice choice = fitter_.without_passes();
    choice.cuts = cuts;
    const bool has_key_pass = !kernels.empty() && kernels.front().shape().key_major;
    choice.query_tile_rows =
        has_key_pass ? kernels.front().shape().tile_columns : kMostQueryTileRows;
    if (has_key_pass && kernels.front().shape().adds_dq) {
      choice.dq_slices = choice.query_tile_rows / tile::kWarpRows *
                         core::ceil_div(kernels.front().shape().head_dim, tile::kPanelColumns);
    }
    for (const BackwardKernel& kernel : kernels) {
      Grid grid = kernel.shape().key_major ? key_grid(kernel, cuts, forward_, hardware_, forced_)
                                           : query_grid(kernel, choice, problem_, hardware_);
      // A later pass starts on each multiprocessor when the one before leaves it.
      grid.claims_work |=
          kernel.on_hopper() != nullptr && !choice.passes.empty() &&
          i64{choice.passes.back().grid.blocks} + grid.schedule.items() > hardware_.multiprocessors;
      if (grid.blocks > 0) {
        choice.passes.push_back({kernel, grid});
      }
    }
    // Neighbouring blocks take neighbouring heads, which are usually neighbours in memory.
    choice.query_tiles = count_items({}, forward_, Side::Queries, choice.query_tile_rows);
    choice.query_tiles.section_strips = forward_.heads;
    return choice;
  }

  // An ordered item takes a group's heads tile by tile, which a variant's state could not follow.
  [[nodiscard]] bool may_order() const {
    return hardware_.takes_hopper_schedule(forward_) && !is_listed(forward_) &&
           (is_plain() || forward_.group_size() == 1);
  }

  [[nodiscard]] double bytes_of_sums() const {
    const core::Batch& batch = forward_.batch;
    return 4.0 * batch.slabs() * batch.q_rows * forward_.heads * forward_.head_dim;
  }

  // With few keys, moving so many sums to and from memory would take as long as the products.
  [[nodiscard]] bool needs_order() const {
    return problem_.deterministic ||
           (usual_keys_seen(forward_) <= kFewKeys &&
            2 * bytes_of_sums() > static_cast<double>(hardware_.l2_bytes));
  }

  // It saves moving the sums, but makes each tile of keys wait for the one before.
  [[nodiscard]] bool order_may_pay() const {
    constexpr double kBytesToRepayAKey = 77e3;
    const auto keys = static_cast<double>(usual_keys_seen(forward_));
    return keys <= 1.25 * kFewKeys &&
           bytes_of_sums() > kBytesToRepayAKey * std::max(keys - 50, 50.0);
  }

  const core::BackwardProblem& problem_;
  const core::AttentionProblem& forward_;
  const Hardware& hardware_;
  const problem::Overrides& forced_;
  const PassFitter fitter_;
};

}  // namespace

BackwardChoice choose_backward(const core::BackwardProblem& problem, const Hardware& hardware,
                               const problem::Overrides& forced) {
  return Planner(problem, hardware, forced).choose();
}

}  // namespace tilewise::cuda
