#include "cuda/launch/backward_choice.hpp"

#include <algorithm>
#include <optional>

#include "cuda/launch/row_map.hpp"

namespace tilewise::cuda {
namespace {

using core::i64;
using kernels::Side;
using kernels::sm90::BackwardConfig;
using tile::GradientPath;

// Of a consumer's 240 registers, those that tiles may take.
constexpr int kTileRegisters = 208;

bool is_wanted(const core::Strided& gradient) { return gradient.data != nullptr; }

bool sums_over_batches(const core::Strided& gradient, const core::Batch& batch) {
  return gradient.batch_stride == 0 && !batch.packed() && batch.sequences > 1;
}

class Planner {
 public:
  Planner(const core::BackwardProblem& problem, const problem::Overrides& forced)
      : problem_(problem), forward_(problem.forward), forced_(forced) {
    forward_.features.for_each_enabled([&]<class Part>(const Part&) {
      choice_.part_gradients.emplace_back();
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
                            in_vectors(problem.d_out, forward_.value_dim);
    choice_.stores_vectors = !gathers && in_vectors(problem.dq, forward_.head_dim) &&
                             in_vectors(problem.dk, forward_.head_dim) &&
                             in_vectors(problem.dv, forward_.value_dim);
  }

  BackwardChoice choose(const Hardware& hardware) && {
    std::vector<BackwardKernel> kernels;
    if (const auto fused = fused_kernel()) {
      kernels = {*fused};
      choice_.adds_dq = true;
    } else {
      kernels = key_major_kernels();
    }
    choice_.query_tile_rows =
        kernels.empty() ? BackwardConfig::kRows : kernels.front().config.tile_columns;
    if (!choice_.adds_dq && (is_wanted(problem_.dq) || has_part_gradient(Side::Queries))) {
      BackwardKernel kernel = kernel_for(Side::Queries, true, is_wanted(problem_.dq), false);
      narrow_to_fit(kernel, forced_.find("dq_columns").value_or(128));
      kernels.push_back(std::move(kernel));
    }
    for (BackwardKernel& kernel : kernels) {
      add_stages(kernel);
      const Grid grid = grid_for(kernel.config, hardware);
      if (grid.blocks > 0) {
        choice_.passes.push_back({std::move(kernel), grid});
      }
    }
    // Neighbouring blocks take neighbouring heads, which are usually neighbours in memory.
    choice_.query_tiles = count_items({}, forward_, Side::Queries, choice_.query_tile_rows);
    choice_.query_tiles.section_strips = forward_.heads;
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
      return {sums ? GradientPath::Add : GradientPath::Store, Side::Queries};
    } else if constexpr (core::HasRowTermGradient<Part, HookMath>) {
      return {GradientPath::RowSums, is_wanted(problem_.dk) ? Side::Keys : Side::Queries};
    } else {
      return {GradientPath::RowSums, Side::Queries, false};
    }
  }

  [[nodiscard]] bool has_part_gradient(Side side) const {
    return std::ranges::any_of(choice_.part_gradients, [&](const PartGradient& gradient) {
      return gradient.path != GradientPath::None && gradient.from_pass && gradient.side == side;
    });
  }

  [[nodiscard]] BackwardKernel kernel_for(Side side, bool differentiates, bool writes_rows,
                                          bool writes_dv) const {
    const core::Batch& batch = forward_.batch;
    BackwardKernel kernel = {
        {.type = forward_.q.type,
         .head_dim = core::round_up(forward_.head_dim, 16),
         .value_dim = core::round_up(forward_.value_dim, 16),
         .key_major = side == Side::Keys,
         .differentiates = differentiates,
         .writes_rows = writes_rows,
         .writes_dv = writes_dv,
         .granule = granule_for({{forward_.q, batch.q_rows, forward_.head_dim},
                                 {problem_.d_out, batch.q_rows, forward_.value_dim},
                                 {forward_.k, batch.k_rows, forward_.head_dim},
                                 {forward_.v, batch.k_rows, forward_.value_dim}},
                                forced_.flag("gather", false)),
         .stores_vectors = choice_.stores_vectors,
         .scales_first = needs_scaling_first(forward_)},
        choose_parts(forward_, false, side == Side::Keys)};
    for_each_part_gradient(
        problem_, [&](const auto&, const core::Strided& destination, std::size_t index) {
          const PartGradient& gradient = choice_.part_gradients[index];
          if (differentiates && gradient.from_pass && gradient.side == side) {
            kernel.parts[index].config.gradient = gradient.path;
            kernel.parts[index].config.gradient_in_pairs = takes_pairs(gradient.path, destination);
          }
        });
    return kernel;
  }

  [[nodiscard]] bool takes_pairs(GradientPath path, const core::Strided& destination) const {
    const int element = core::size_of(destination.type);
    const bool pairs_align =
        path == GradientPath::Add ||
        (path == GradientPath::Store && element <= 4 && row_alignment(destination) >= 2 * element);
    return pairs_align && !forward_.batch.packed() && forward_.batch.k_rows % 2 == 0;
  }

  [[nodiscard]] int registers(const BackwardKernel& kernel) const {
    const BackwardConfig& config = kernel.config;
    const int score_tiles = !config.differentiates ? 1 : keeps_scores_ ? 3 : 2;
    const int sums =
        (config.writes_rows ? config.head_dim : 0) + (config.writes_dv ? config.value_dim : 0);
    const int for_parts = 8 * std::min(static_cast<int>(kernel.parts.size()), 3);
    return (sums + score_tiles * config.tile_columns) / 2 + for_parts;
  }

  [[nodiscard]] bool fits(const BackwardKernel& kernel) const {
    return registers(kernel) <= kTileRegisters &&
           kernel.shared_bytes() <= kernels::sm90::kSharedMemoryBytes;
  }

  void narrow_to_fit(BackwardKernel& kernel, int most_columns) const {
    int& columns = kernel.config.tile_columns;
    columns = std::clamp(most_columns / 16 * 16, 16, 128);
    while (columns > 16 && !fits(kernel)) {
      columns -= 16;
    }
    // Sequences and their tiles of rows are most often multiples of these.
    columns = columns >= 64 ? columns / 32 * 32 : columns;
  }

  // Five products in one pass, against seven in two. dQ is then added up in no fixed order.
  [[nodiscard]] std::optional<BackwardKernel> fused_kernel() const {
    const bool wants_keys = is_wanted(problem_.dk) || is_wanted(problem_.dv);
    if (problem_.deterministic || !is_wanted(problem_.dq) || !wants_keys ||
        has_part_gradient(Side::Queries) || forward_.head_dim > 128) {
      return std::nullopt;
    }
    BackwardKernel kernel =
        kernel_for(Side::Keys, true, is_wanted(problem_.dk), is_wanted(problem_.dv));
    kernel.config.adds_dq = true;
    kernel.config.tile_columns = forward_.head_dim <= 64 ? 128 : 64;
    // dQ's sums are padded to whole tiles, which short sequences would leave mostly empty.
    const bool fills_tiles =
        2 * typical_extent(forward_.batch).queries >= kernel.config.tile_columns;
    return fits(kernel) && forced_.flag("fused", fills_tiles) ? std::optional(kernel)
                                                              : std::nullopt;
  }

  // One pass for dK and dV if both fit in registers, else one each. They share tiles of queries.
  [[nodiscard]] std::vector<BackwardKernel> key_major_kernels() const {
    const bool dk = is_wanted(problem_.dk);
    const bool dv = is_wanted(problem_.dv);
    const bool differentiates = dk || has_part_gradient(Side::Keys);
    if (!differentiates && !dv) {
      return {};
    }
    std::vector<BackwardKernel> kernels = {kernel_for(Side::Keys, differentiates, dk, dv)};
    kernels.front().config.tile_columns = 32;
    if (dk && dv && !fits(kernels.front())) {
      kernels = {kernel_for(Side::Keys, true, true, false),
                 kernel_for(Side::Keys, false, false, true)};
    }
    narrow_to_fit(kernels.front(), forced_.find("dk_columns").value_or(128));
    kernels.back().config.tile_columns = kernels.front().config.tile_columns;
    return kernels;
  }

  // Spends the shared memory that is left, on what hides most latency first.
  static void add_stages(BackwardKernel& kernel) {
    BackwardConfig& config = kernel.config;
    for (int* stages : {&config.column_value_stages, &config.row_stages, &config.row_value_stages,
                        &config.column_stages, &config.column_value_stages}) {
      ++*stages;
      if (kernel.shared_bytes() > kernels::sm90::kSharedMemoryBytes) {
        --*stages;
        break;
      }
    }
  }

  [[nodiscard]] Grid grid_for(const BackwardConfig& config, const Hardware& hardware) const {
    const Extent extent = typical_extent(forward_.batch);
    const int group = forward_.group_size();
    const i64 row_bytes = 2LL * (forward_.head_dim + forward_.value_dim);
    if (config.key_major) {
      // A group's heads are streamed one after another, so only one need be in L2.
      const i64 bytes = extent.queries * (row_bytes + (config.adds_dq ? 4 * forward_.head_dim : 0));
      return choose_grid(
          count_items({.head_step = group}, forward_, Side::Keys, BackwardConfig::kRows), forward_,
          bytes, 1, hardware, forced_);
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
    return choose_grid(count_items(schedule, forward_, Side::Queries, BackwardConfig::kRows),
                       forward_, extent.keys * row_bytes, group, hardware, forced_);
  }

  const core::BackwardProblem& problem_;
  const core::AttentionProblem& forward_;
  const problem::Overrides& forced_;
  bool keeps_scores_ = false;  // a part's derivative needs the scores that it was given
  BackwardChoice choice_;
};

}  // namespace

BackwardChoice choose_backward(const core::BackwardProblem& problem, const Hardware& hardware,
                               const problem::Overrides& forced) {
  return Planner(problem, forced).choose(hardware);
}

}  // namespace tilewise::cuda
