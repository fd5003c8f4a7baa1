// A consumer warpgroup of the key-major pass for heads so wide that one warpgroup's registers hold
// only dK or dV. Both have the same 64 keys. The first rebuilds the weights, hands them over and
// sums dV; the second works out dP and sums dK.
#pragma once

#include "cuda/kernels/sm90/backward_results.cuh"
#include "cuda/kernels/sm90/backward_twins.cuh"

namespace tilewise::kernels::sm90 {

template <BackwardConfig C, class Variant, class Shared, bool kWeighs>
class PairedConsumer {
 public:
  TILEWISE_INLINE PairedConsumer(const BackwardParameters& parameters, Shared shared, int warp)
      : parameters_(parameters),
        problem_(parameters.problem.forward),
        shared_(shared),
        warp_(warp),
        kept_(kWeighs ? shared.books().rows : shared.books().row_values),
        queries_(shared.books().columns),
        d_outs_(shared.books().column_values) {}

  TILEWISE_INLINE void run() {
    for_each_announced(shared_.books().work, [&](const Work& work) {
      walk_ = uniform_walk(work);
      sums_.clear();
      kept_.wait_until_filled();
      held_.load(kept());
      held_.pin();
      kept_.release_if(walk_.tiles.size() == 0);
      const int heads = parameters_.schedule.head_step;
#pragma unroll 1
      for (int member = 0; member < heads; ++member) {
#pragma unroll 1
        for (int tile = walk_.tiles.begin; tile < walk_.tiles.end; ++tile) {
          step(work, tile, member == heads - 1 && tile == walk_.tiles.end - 1);
        }
      }
      held_.keep_until_here();
      write_sums(work);
    });
  }

 private:
  static_assert(!Variant::kHasParts && !C.listed && C.row_stages == C.row_value_stages);
  using Gradients = ScoreGradients<C.summing_only(kWeighs), Variant>;
  using Scores = tile::Accumulator<C.tile_columns>;

  // The products run in the order QK, dP, dV, dK, and each covers the other warpgroup's arithmetic.
  // kScoresStarted also tells the first warpgroup that its last weights have been taken.
  enum Meeting : core::u8 { kScoresStarted = 1, kWeightsReady, kStepsDone };
  static constexpr int kThreads = 2 * ptx::kWarpgroupThreads;

  // With twins, the scratch is where the weights were, and will be.
  TILEWISE_INLINE void write_sums(const Work& work) {
    if constexpr (C.has_twins()) {
      ptx::named_barrier_sync(kStepsDone, kThreads);
    }
    write_gradients(parameters_, work, part(), scores_, sums_, sums_, shared_.scratch(warp_));
    if constexpr (C.has_twins()) {
      ptx::wait_for_bulk_reads();
      __syncwarp();
    }
  }

  TILEWISE_INLINE void step(const Work& work, int tile, bool is_last) {
    sums_.pin();
    queries_.wait_until_filled();
    const typename Gradients::Place place = {tile * C.tile_columns,
                                             shared_.query_arrays(queries_.stage())};
    const bool has_huge = scores_.has_huge(place);
    Scores weights;
    if constexpr (kWeighs) {
      tile::start_product_transposed(weights, held_, kept(), queries());
      ptx::named_barrier_sync(kScoresStarted, kThreads);
      tile::await<0>(weights);
      kept_.release_if(is_last);
      scores_.transform(problem_, place, weights);
      if (walk_.partial(tile)) {
        tile::hide_outside(weights, visible(work).of, place.first_column);
      }
      scores_.subtract_huge(problem_, place, has_huge, weights);
      scores_.exponentiate(problem_, place, weights);
      weights.store(shared_.weights(warp_));
      ptx::named_barrier_arrive(kWeightsReady, kThreads);
      queries_.release();
      d_outs_.wait_until_filled();
      add(weights, d_outs());
      d_outs_.release();
    } else {
      Scores gradients;
      d_outs_.wait_until_filled();
      ptx::named_barrier_sync(kScoresStarted, kThreads);
      tile::start_product_transposed(gradients, held_, kept(), d_outs());
      ptx::named_barrier_sync(kWeightsReady, kThreads);
      weights.load(shared_.weights(warp_ % 4));
      tile::await<0>(gradients);
      kept_.release_if(is_last);
      d_outs_.release();
      scores_.expect_huge(has_huge);
      scores_.differentiate(parameters_, place, weights, gradients);
      add(gradients, queries());
      queries_.release();
    }
  }

  template <class Tile>
  TILEWISE_INLINE void add(const Scores& factors, const Tile& columns) {
    tile::RegisterTile<C.type, C.tile_columns> rounded;
    rounded.round_from(factors);
    rounded.pin();
    tile::start_adding_product(sums_, rounded, columns);
    if constexpr (C.has_twins() && !kWeighs) {
      sender_.hand_over(shared_, rounded, warp_);
    }
    tile::await<0>(sums_);
  }

  [[nodiscard]] TILEWISE_INLINE auto visible(const Work& work) const {
    return Gradients::visible_from(problem_.band, thread_rows(work, part()));
  }

  // Counts the item's keys by sixteens.
  [[nodiscard]] TILEWISE_INLINE int part() const {
    return warp_ % 4 + (C.has_twins() ? 4 * ptx::twin_rank() : 0);
  }

  // K, or V.
  TILEWISE_INLINE const auto& kept() const {
    if constexpr (kWeighs) {
      return *shared_.rows(kept_.stage());
    } else {
      return *shared_.row_values(kept_.stage());
    }
  }
  TILEWISE_INLINE const auto& queries() const { return shared_.columns(queries_.stage()); }
  TILEWISE_INLINE const auto& d_outs() const { return shared_.column_values(d_outs_.stage()); }

  const BackwardParameters& parameters_;
  const core::AttentionProblem& problem_;
  const Shared shared_;
  const int warp_;  // among the consumers
  tile::Cursor<C.row_stages> kept_;
  tile::Cursor<C.column_stages> queries_;
  tile::Cursor<C.column_value_stages> d_outs_;

  core::TileWalk walk_;
  Gradients scores_;
  TwinSender<Shared> sender_;
  tile::RegisterTile<C.type, core::lesser(C.held_columns, kWeighs ? C.head_dim : C.value_dim)>
      held_;
  tile::Accumulator<kWeighs ? C.value_dim : C.head_dim> sums_;
};

}  // namespace tilewise::kernels::sm90
