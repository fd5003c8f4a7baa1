// How a consumer writes the gradients of its own rows when no other warp does it.
#pragma once

#include "cuda/kernels/score_gradients.cuh"
#include "cuda/kernels/sm90/backward_shared.cuh"

namespace tilewise::kernels::sm90 {

// `part` counts the tile's rows by sixteens.
template <BackwardConfig C, class Variant, class RowGradient, class Dv>
TILEWISE_INLINE void write_gradients(const BackwardParameters& parameters, const Work& work,
                                     int part, const ScoreGradients<C, Variant>& scores,
                                     RowGradient& row_gradient, Dv& dv, core::u8* scratch) {
  const core::BackwardProblem& problem = parameters.problem;
  const tile::ThreadRows own = thread_rows(work, part);
  const auto visible = scores.visible_from(problem.forward.band, own);
  if constexpr (C.staged_panels == 0) {
    scores.write(parameters, own, visible, row_gradient, dv, scratch, 0, work.split);
  } else {
    const tile::RowSpan rows =
        result_rows<C>(parameters, work, part * tile::kWarpRows, tile::kWarpRows);
    scores.complete(
        problem.forward, visible, row_gradient, dv, [&](const auto& gradient, bool is_dv) {
          tile::store_through<C.type, C.staged_panels>(
              scratch, gradient, is_dv ? &parameters.dv_map : &parameters.row_gradient_map,
              is_dv         ? problem.dv
              : C.key_major ? problem.dk
                            : problem.dq,
              rows);
        });
  }
}

}  // namespace tilewise::kernels::sm90
