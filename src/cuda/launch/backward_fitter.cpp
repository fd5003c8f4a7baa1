#include "cuda/launch/backward_fitter.hpp"

#include <algorithm>
#include <type_traits>

#include "cuda/launch/backward_tiles.hpp"
#include "cuda/launch/row_map.hpp"
#include "problem/argument.hpp"
#include "problem/user_variant.hpp"

namespace tilewise::cuda {
namespace {

using kernels::Side;
using tile::GradientPath;

bool is_wanted(const core::Strided& gradient) { return gradient.data != nullptr; }

bool takes_tma(const core::Strided& gradient, int rows, int columns) {
  return !is_wanted(gradient) || tma_can_store(gradient, rows, columns);
}

template <class Part>
PartGradient route(const core::BackwardProblem& problem, const core::Strided& destination) {
  if constexpr (core::HasOperandGradient<Part, HookMath>) {
    if (destination.column_stride == 0 || destination.row_stride == 0) {
      return {GradientPath::RowSums, destination.column_stride == 0 ? Side::Queries : Side::Keys};
    }
    const bool sums = sums_over_batches(destination, problem.forward.batch) ||
                      (destination.head_stride == 0 && problem.forward.heads > 1);
    // Slices are padded, and a packed sequence may start anywhere in one.
    const bool in_slices =
        sums && !problem.forward.batch.packed() && destination.type != core::Element::Float64 &&
        std::min(problem.forward.batch.q_rows, problem.forward.batch.k_rows) >= tile::kPanelColumns;
    return {sums ? GradientPath::Add : GradientPath::Store, Side::Queries, true, in_slices};
  } else if constexpr (core::HasRowTermGradient<Part, HookMath>) {
    return {GradientPath::RowSums, is_wanted(problem.dk) ? Side::Keys : Side::Queries};
  } else {
    return {GradientPath::RowSums, Side::Queries, false};
  }
}

// Its hooks add to the gradients themselves, in just one pass.
PartGradient route_of_user(const core::BackwardProblem& problem, const core::UserVariant& part) {
  if (!part.adds_gradients) {
    return {};
  }
  if (problem.deterministic) {
    problem::fail(
        "deterministic is set, but a GPU adds up the gradients of a variant's tensors in no "
        "fixed order");
  }
  return {GradientPath::Add, is_wanted(problem.dk) ? Side::Keys : Side::Queries};
}

bool takes_pairs(const core::Batch& batch, GradientPath path, const core::Strided& destination) {
  const int element = core::size_of(destination.type);
  return path == GradientPath::Store && element <= 4 && row_alignment(destination) >= 2 * element &&
         !batch.packed() && batch.k_rows % 2 == 0;
}

}  // namespace

PassFitter::PassFitter(const core::BackwardProblem& problem, const Hardware& hardware,
                       const problem::Overrides& forced)
    : problem_(problem), forward_(problem.forward), hardware_(hardware), forced_(forced) {
  forward_.features.for_each_enabled([&]<class Part>(const Part& part) {
    choice_.part_gradients.emplace_back();
    if constexpr (std::is_same_v<Part, core::UserVariant>) {
      keeps_scores_ = keeps_scores_ || part.code->keeps_scores;
      choice_.part_gradients.back() = route_of_user(problem, part);
    }
    keeps_scores_ = keeps_scores_ || core::HasScoreGradient<Part, HookMath>;
  });
  for_each_part_gradient(
      problem, [&]<class Part>(const Part&, const core::Strided& destination, std::size_t index) {
        choice_.part_gradients[index] = route<Part>(problem, destination);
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

std::vector<BackwardKernel> PassFitter::kernels_for(DqPath path, bool writes_shares) const {
  const bool wants_queries = is_wanted(problem_.dq);
  if (path != DqPath::OwnPass) {
    return wants_queries && wants_keys() && !has_part_gradient(Side::Queries)
               ? fit(Side::Keys, path, writes_shares)
               : std::vector<BackwardKernel>();
  }
  std::vector<BackwardKernel> kernels;
  if (wants_keys() || has_part_gradient(Side::Keys)) {
    kernels = fit(Side::Keys, path, writes_shares);
  }
  if (wants_queries || has_part_gradient(Side::Queries)) {
    kernels.push_back(fit(Side::Queries, path, false).front());
  }
  return kernels;
}

bool PassFitter::has_part_gradient(Side side) const {
  return std::ranges::any_of(choice_.part_gradients, [&](const PartGradient& gradient) {
    return gradient.path != GradientPath::None && gradient.from_pass && gradient.side == side;
  });
}

bool PassFitter::wants_keys() const { return is_wanted(problem_.dk) || is_wanted(problem_.dv); }

std::vector<BackwardKernel> PassFitter::fit(Side side, DqPath path, bool writes_shares) const {
  const bool adds_dq = path != DqPath::OwnPass;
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
       .writes_shares = writes_shares},
      choose_parts(forward_, false, key_major),
      keeps_scores_,
      key_major ? forward_.blocks.block_queries : forward_.blocks.block_keys,
      path == DqPath::InOrder,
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
                                         : takes_pairs(batch, config.gradient, destination);
      });
  return on_hopper ? sm90::fit_pass(request) : sm80::fit_pass(request);
}

}  // namespace tilewise::cuda
