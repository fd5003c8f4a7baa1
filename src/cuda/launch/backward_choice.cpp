#include "cuda/launch/backward_choice.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>
#include <type_traits>

#include "cuda/launch/backward_tiles.hpp"
#include "cuda/launch/backward_times.hpp"
#include "cuda/launch/relay_choice.hpp"
#include "cuda/launch/row_map.hpp"
#include "problem/argument.hpp"
#include "problem/user_variant.hpp"

namespace tilewise::cuda {
namespace {

using core::i64;
using kernels::Side;
using tile::GradientPath;

constexpr int kMostQueryTileRows = 128;

bool is_wanted(const core::Strided& gradient) { return gradient.data != nullptr; }

bool takes_tma(const core::Strided& gradient, int rows, int columns) {
  return !is_wanted(gradient) || tma_can_store(gradient, rows, columns);
}

bool sums_over_batches(const core::Strided& gradient, const core::Batch& batch) {
  return gradient.batch_stride == 0 && !batch.packed() && batch.sequences > 1;
}

class Planner {
 public:
  Planner(const core::BackwardProblem& problem, const Hardware& hardware,
          const problem::Overrides& forced)
      : problem_(problem), forward_(problem.forward), hardware_(hardware), forced_(forced) {
    forward_.features.for_each_enabled([&]<class Part>(const Part& part) {
      choice_.part_gradients.emplace_back();
      if constexpr (std::is_same_v<Part, core::UserVariant>) {
        keeps_scores_ = keeps_scores_ || part.code->keeps_scores;
        choice_.part_gradients.back() = route_of_user(part);
      }
      keeps_scores_ = keeps_scores_ || core::HasScoreGradient<Part, HookMath>;
    });
    for_each_part_gradient(
        problem, [&]<class Part>(const Part&, const core::Strided& destination, std::size_t index) {
          choice_.part_gradients[index] = route<Part>(destination);
        });
    const auto in_vectors = [](const core::Strided& tensor, int columns) {
      return !is_wanted(tensor) || has_whole_vectors(tensor, columns);
    };
    const bool gathers = forced.flag("gather", false);
    choice_.reads_vectors = !gathers && in_vectors(forward_.out, forward_.value_dim) &&
                            in_vectors(problem.d_out, forward_.value_dim) &&
                            (!forward_.has_guard_bits || (forward_.state.column_stride == 1 &&
                                                          row_alignment(forward_.state) >= 8));
    choice_.stores_vectors = !gathers && in_vectors(problem.dq, forward_.head_dim) &&
                             in_vectors(problem.dk, forward_.head_dim) &&
                             in_vectors(problem.dv, forward_.value_dim);
  }

  BackwardChoice choose() && {
    std::vector<BackwardKernel> kernels = fused_kernel();
    const bool adds_dq = !kernels.empty();
    if (!adds_dq && (wants_keys() || has_part_gradient(Side::Keys))) {
      kernels = fit(Side::Keys, false);
    }
    choice_.group_parts = wants_keys() ? choose_group_parts(kernels) : 1;
    if (choice_.group_parts > 1) {
      kernels = fit(Side::Keys, adds_dq);
    }
    choice_.query_tile_rows =
        kernels.empty() ? kMostQueryTileRows : kernels.front().shape().tile_columns;
    if (adds_dq) {
      choice_.dq_slices = choice_.query_tile_rows / tile::kWarpRows *
                          core::ceil_div(kernels.front().shape().head_dim, tile::kPanelColumns);
    } else if (is_wanted(problem_.dq) || has_part_gradient(Side::Queries)) {
      kernels.push_back(fit(Side::Queries, false).front());
    }
    for (BackwardKernel& kernel : kernels) {
      Grid grid = grid_for(kernel);
      // A later pass starts on each multiprocessor when the one before leaves it.
      grid.claims_work |= !choice_.passes.empty() && grid.blocks < grid.schedule.items();
      if (grid.blocks > 0) {
        choice_.passes.push_back({std::move(kernel), grid});
      }
    }
    // Neighbouring blocks take neighbouring heads, which are usually neighbours in memory.
    choice_.query_tiles = count_items({}, forward_, Side::Queries, choice_.query_tile_rows);
    choice_.query_tiles.section_strips = forward_.heads;
    add_relay(choice_, forward_, hardware_, forced_);
    return std::move(choice_);
  }

 private:
  template <class Part>
  [[nodiscard]] PartGradient route(const core::Strided& destination) const {
    if constexpr (core::HasOperandGradient<Part, HookMath>) {
      if (destination.column_stride == 0 || destination.row_stride == 0) {
        return {GradientPath::RowSums, destination.column_stride == 0 ? Side::Queries : Side::Keys};
      }
      const bool sums = sums_over_batches(destination, forward_.batch) ||
                        (destination.head_stride == 0 && forward_.heads > 1);
      // Slices are padded, and a packed sequence may start anywhere in one.
      const bool in_slices =
          sums && !forward_.batch.packed() && destination.type != core::Element::Float64 &&
          std::min(forward_.batch.q_rows, forward_.batch.k_rows) >= tile::kPanelColumns;
      return {sums ? GradientPath::Add : GradientPath::Store, Side::Queries, true, in_slices};
    } else if constexpr (core::HasRowTermGradient<Part, HookMath>) {
      return {GradientPath::RowSums, is_wanted(problem_.dk) ? Side::Keys : Side::Queries};
    } else {
      return {GradientPath::RowSums, Side::Queries, false};
    }
  }

  // Its hooks add to the gradients themselves, in just one pass.
  [[nodiscard]] PartGradient route_of_user(const core::UserVariant& part) const {
    if (!part.adds_gradients) {
      return {};
    }
    if (problem_.deterministic) {
      problem::fail(
          "deterministic is set, but a GPU adds up the gradients of a variant's tensors in no "
          "fixed order");
    }
    return {GradientPath::Add, is_wanted(problem_.dk) ? Side::Keys : Side::Queries};
  }

  [[nodiscard]] bool has_part_gradient(Side side) const {
    return std::ranges::any_of(choice_.part_gradients, [&](const PartGradient& gradient) {
      return gradient.path != GradientPath::None && gradient.from_pass && gradient.side == side;
    });
  }

  [[nodiscard]] bool wants_keys() const { return is_wanted(problem_.dk) || is_wanted(problem_.dv); }

  [[nodiscard]] std::vector<BackwardKernel> fit(Side side, bool adds_dq) const {
    const core::Batch& batch = forward_.batch;
    const bool key_major = side == Side::Keys;
    const bool writes_rows = is_wanted(key_major ? problem_.dk : problem_.dq);
    const bool on_hopper = hardware_.takes_hopper_schedule(forward_);
    PassRequest request = {
        hardware_,
        forced_,
        {.type = forward_.q.type,
         .head_dim = core::round_up(forward_.head_dim, 16),
         .value_dim = core::round_up(forward_.value_dim, 16),
         .key_major = key_major,
         .differentiates = writes_rows || adds_dq || has_part_gradient(side),
         .writes_rows = writes_rows,
         .writes_dv = key_major && is_wanted(problem_.dv),
         .adds_dq = adds_dq,
         .granule = granule_for({{forward_.q, batch.q_rows, forward_.head_dim},
                                 {problem_.d_out, batch.q_rows, forward_.value_dim},
                                 {forward_.k, batch.k_rows, forward_.head_dim},
                                 {forward_.v, batch.k_rows, forward_.value_dim}},
                                !on_hopper || forced_.flag("gather", false)),
         .stores_vectors = choice_.stores_vectors,
         .scales_first = needs_scaling_first(forward_),
         .full_precision = needs_full_precision(forward_),
         .listed = is_listed(forward_),
         .writes_shares = key_major && choice_.group_parts > 1},
        choose_parts(forward_, false, key_major),
        keeps_scores_,
        key_major ? forward_.blocks.block_queries : forward_.blocks.block_keys,
        adds_dq && adds_in_order(),
        choice_.stores_vectors && takes_tma(problem_.dq, batch.q_rows, forward_.head_dim) &&
            takes_tma(problem_.dk, batch.k_rows, forward_.head_dim) &&
            takes_tma(problem_.dv, batch.k_rows, forward_.value_dim)};
    for (std::size_t index = 0; index < request.parts.size(); ++index) {
      const PartGradient& gradient = choice_.part_gradients[index];
      if (gradient.from_pass && gradient.side == side) {
        request.parts[index].config.gradient = gradient.path;
      }
    }
    for_each_part_gradient(
        problem_, [&](const auto&, const core::Strided& destination, std::size_t index) {
          tile::PartConfig& config = request.parts[index].config;
          config.gradient_in_vectors = config.gradient == GradientPath::Add
                                           ? choice_.part_gradients[index].in_slices
                                           : takes_pairs(config.gradient, destination);
        });
    return on_hopper ? sm90::fit_pass(request) : sm80::fit_pass(request);
  }

  [[nodiscard]] bool takes_pairs(GradientPath path, const core::Strided& destination) const {
    const int element = core::size_of(destination.type);
    return path == GradientPath::Store && element <= 4 &&
           row_alignment(destination) >= 2 * element && !forward_.batch.packed() &&
           forward_.batch.k_rows % 2 == 0;
  }

  // An ordered item takes a group's heads tile by tile, which a variant's state could not follow.
  [[nodiscard]] bool adds_in_order() const {
    return hardware_.takes_hopper_schedule(forward_) && !is_listed(forward_) &&
           (choice_.part_gradients.empty() || forward_.group_size() == 1) &&
           forced_.flag("ordered", problem_.deterministic || order_pays());
  }

  // It keeps the sums in L2, where few would stay anyway. And one tile of keys waits for none.
  [[nodiscard]] bool order_pays() const {
    const core::Batch& batch = forward_.batch;
    const double sum_bytes =
        4.0 * batch.slabs() * batch.q_rows * forward_.heads * forward_.head_dim;
    return batch.k_rows <= 2 * tile::kWarpgroupRows ||
           (has_few_keys() && 2 * sum_bytes > static_cast<double>(hardware_.l2_bytes));
  }

  // Then moving dQ's sums to and from memory would take as long as the products.
  [[nodiscard]] bool has_few_keys() const {
    constexpr int kFewKeys = 576;
    // Most of a packed batch's rows are in its longer sequences.
    const i64 keys = typical_extent(forward_.batch).keys * (forward_.batch.packed() ? 2 : 1);
    return keys <= (forward_.band.right == 0 ? 2 : 1) * kFewKeys;
  }

  // Five products in one pass, against seven in two.
  [[nodiscard]] std::vector<BackwardKernel> fused_kernel() const {
    if ((problem_.deterministic && !adds_in_order()) || !is_wanted(problem_.dq) || !wants_keys() ||
        has_part_gradient(Side::Queries)) {
      return {};
    }
    std::vector<BackwardKernel> kernels = fit(Side::Keys, true);
    if (!kernels.empty() && !forced_.flag("fused", sums_of_dq_pay(kernels.front()))) {
      kernels.clear();
    }
    return kernels;
  }

  [[nodiscard]] bool sums_of_dq_pay(const BackwardKernel& kernel) const {
    // They are padded to whole tiles, which short sequences would leave mostly empty.
    return 2 * typical_extent(forward_.batch).queries >= kernel.shape().tile_columns;
  }

  // Of each query that a key-major pass streams, or each key of a query-major one.
  [[nodiscard]] i64 streamed_bytes(const kernels::BackwardShape& shape) const {
    return i64{core::size_of(shape.type)} * (forward_.head_dim + forward_.value_dim) +
           (shape.adds_dq ? 4 * forward_.head_dim : 0);
  }

  // Under a causal mask, blocks drift apart over a group's heads, and L2 must hold them all.
  [[nodiscard]] double slowdown_by_misses(const BackwardKernel& kernel, int heads) const {
    if (kernel.on_hopper() == nullptr || !kernel.shape().adds_dq || kernel.shape().listed ||
        forward_.band.right != 0 || is_ordered(kernel)) {
      return 1;
    }
    const i64 queries = std::min<i64>(typical_extent(forward_.batch).queries, forward_.band.left);
    const auto bytes = static_cast<double>(queries * heads * streamed_bytes(kernel.shape()));
    return 1 + 0.12 * std::clamp(3 * bytes / static_cast<double>(hardware_.l2_bytes) - 1, 0.0, 1.0);
  }

  [[nodiscard]] kernels::Schedule key_items(const BackwardKernel& kernel, int group_parts) const {
    return count_items({.head_step = forward_.group_size() / group_parts}, forward_, Side::Keys,
                       kernel.tile_rows());
  }

  // Items that each take a whole group may be too few to fill the GPU evenly, or overflow L2.
  [[nodiscard]] int choose_group_parts(const std::vector<BackwardKernel>& kernels) const {
    constexpr double kLaunchTime = 5000;
    constexpr double kMostShareBytes = 512 << 20;
    const int group = forward_.group_size();
    if (const std::optional<int> parts = forced_.find("group_parts")) {
      return std::gcd(group, std::max(*parts, 1));
    }
    const double share_bytes = 4.0 * forward_.batch.slabs() * forward_.batch.k_rows *
                               forward_.kv_heads * (forward_.head_dim + forward_.value_dim);
    const auto time_with = [&](int parts) {
      double time = parts == 1 ? 0
                               : kLaunchTime + parts * share_bytes /
                                                   (hardware_.multiprocessors * kBytesTogether);
      for (const BackwardKernel& kernel : kernels) {
        time += pass_time(kernel, key_items(kernel, parts), forward_, hardware_.multiprocessors) *
                slowdown_by_misses(kernel, group / parts);
      }
      return time;
    };
    int best = 1;
    for (int parts = 2; parts <= std::min(group, hardware_.multiprocessors) &&
                        parts * share_bytes <= kMostShareBytes;
         ++parts) {
      // A gain of less than a fiftieth is not worth the workspace.
      best = group % parts == 0 && time_with(parts) < 0.98 * time_with(best) ? parts : best;
    }
    return best;
  }

  // An item that follows the keys before it too closely waits for them, and one that is too late
  // finds their sums gone from L2. So strips are interleaved until it starts a few steps after.
  [[nodiscard]] Grid spaced_for_order(Grid grid, const BackwardKernel& kernel) const {
    const double steps_apart = has_few_keys() ? 2 : 3;
    const double strips = steps_apart * hardware_.multiprocessors /
                          steps_of_usual_item(kernel, grid.schedule, forward_);
    grid.schedule.section_strips =
        std::clamp<i64>(static_cast<i64>(std::ceil(strips)), 1, std::max(grid.schedule.strips, 1U));
    grid.blocks = std::min<unsigned>(
        grid.blocks, std::max(forced_.find("blocks").value_or(hardware_.multiprocessors), 1));
    grid.claims_work = true;
    return grid;
  }

  [[nodiscard]] Grid grid_for(const BackwardKernel& kernel) const {
    const kernels::BackwardShape& config = kernel.shape();
    const Extent extent = typical_extent(forward_.batch);
    const int group = forward_.group_size();
    if (config.key_major) {
      // A group's heads are streamed one after another, so only one need be in L2.
      Grid grid = choose_grid(key_items(kernel, choice_.group_parts), forward_,
                              extent.queries * streamed_bytes(config), 1, hardware_);
      if (is_ordered(kernel)) {
        return spaced_for_order(grid, kernel);
      }
      // In a narrow window all items cost the same, and neighbours meet the same queries.
      if (!forward_.batch.packed() && grid.schedule.inner_batches == 1 &&
          4 * (i64{forward_.band.left} + forward_.band.right) < extent.keys) {
        grid.schedule.section_strips = 1;
      } else if (grid.claims_work && grid.schedule.items() < 6 * grid.blocks) {
        // The last section's long items would start too late, which costs more than misses.
        grid.schedule.section_strips =
            std::min(2 * grid.schedule.section_strips, grid.schedule.strips);
      }
      return grid;
    }
    kernels::Schedule schedule;
    for_each_part_gradient(
        problem_, [&](const auto&, const core::Strided& destination, std::size_t index) {
          if (problem_.deterministic && choice_.part_gradients[index].path == GradientPath::Add) {
            schedule.serial_batches =
                sums_over_batches(destination, forward_.batch) ? forward_.batch.sequences : 1;
            schedule.head_step = schedule.serial_heads =
                destination.head_stride == 0 ? forward_.heads : 1;
          }
        });
    return choose_grid(count_items(schedule, forward_, Side::Queries, kernel.tile_rows()), forward_,
                       extent.keys * streamed_bytes(config), group, hardware_);
  }

  const core::BackwardProblem& problem_;
  const core::AttentionProblem& forward_;
  const Hardware& hardware_;
  const problem::Overrides& forced_;
  bool keeps_scores_ = false;
  BackwardChoice choice_;
};

}  // namespace

BackwardChoice choose_backward(const core::BackwardProblem& problem, const Hardware& hardware,
                               const problem::Overrides& forced) {
  return Planner(problem, hardware, forced).choose();
}

}  // namespace tilewise::cuda
