// A consumer warpgroup of a backward pass: 64 rows against one tile of columns after another.
// BackwardShape says what rows and columns are.
#pragma once

#include "cuda/kernels/sm90/backward_results.cuh"

namespace tilewise::kernels::sm90 {

template <BackwardConfig C, class Variant, class Shared, int kDqColumns>
class BackwardConsumer {
 public:
  TILEWISE_INLINE BackwardConsumer(const BackwardParameters& parameters, Shared shared, int warp)
      : parameters_(parameters),
        problem_(parameters.problem.forward),
        shared_(shared),
        warp_(warp),
        group_(warp / 4),
        rows_(shared.books().rows),
        row_values_(shared.books().row_values),
        columns_(shared.books().columns),
        column_values_(shared.books().column_values),
        exchange_(shared.books().gradients),
        scratch_(shared.books().scratch[warp / 4]) {}

  TILEWISE_INLINE void run() {
    for_each_announced(shared_.books().work, [&](const Work& work) {
      walk_ = uniform_walk(work);
      row_gradient_.clear();
      dv_.clear();
      rows_.wait_until_filled();
      held_rows_.load(rows());
      held_rows_.pin();
      if constexpr (C.differentiates) {
        row_values_.wait_until_filled();
        held_row_values_.load(row_values());
        held_row_values_.pin();
        row_values_.release_if(walk_.tiles.size() == 0);
      }
      if constexpr (C.is_ordered) {
        walk_tile_by_tile(work);
      } else {
        walk_head_by_head(work);
      }
      held_rows_.keep_until_here();
      held_row_values_.keep_until_here();
      if constexpr (C.adds_dq) {
        hand_over_rows(work);
      } else {
        rows_.release();
        write_gradients(parameters_, work, warp_, scores_, row_gradient_, dv_,
                        shared_.scratch(warp_));
      }
    });
  }

 private:
  using Gradients = ScoreGradients<C, Variant>;
  using Scores = tile::Accumulator<C.tile_columns>;
  using Rounded = tile::RegisterTile<C.type, C.tile_columns>;

  // These are `for_each_step`'s two orders.
  TILEWISE_INLINE void walk_head_by_head(const Work& work) {
    const int heads = C.key_major ? int{parameters_.schedule.head_step} : 1;
#pragma unroll 1
    for (int member = 0; member < heads; ++member) {
      begin_head(work, member, walk_.tiles.begin);
#pragma unroll 1
      for (int index = walk_.tiles.begin; index < walk_.tiles.end; ++index) {
        step(work, member, index, member == heads - 1 && index == walk_.tiles.end - 1);
      }
      scores_.end_head();
    }
  }

  // Only a variant would tell the heads apart, and with one an item has a single head.
  TILEWISE_INLINE void walk_tile_by_tile(const Work& work) {
    const int heads = Variant::kHasParts ? 1 : int{parameters_.schedule.head_step};
    begin_head(work, 0, walk_.tiles.end - 1);
#pragma unroll 1
    for (int index = walk_.tiles.end - 1; index >= walk_.tiles.begin; --index) {
#pragma unroll 1
      for (int member = 0; member < heads; ++member) {
        step(work, member, index, member == heads - 1 && index == walk_.tiles.begin);
      }
    }
    scores_.end_head();
  }

  TILEWISE_INLINE void begin_head(const Work& work, int member, int first_index) {
    scores_.begin_head(parameters_, thread_rows(work, warp_), work.head + member,
                       parameters_.tiles.first_of(problem_, work, work.head + member));
    fetch_operands(first_index);
  }

  // Few tiles need it, so it is not kept in registers.
  [[nodiscard]] TILEWISE_INLINE auto visible(const Work& work) const {
    return Gradients::visible_from(problem_.band, thread_rows(work, warp_));
  }

  TILEWISE_INLINE void fetch_operands(int index) {
    if (Variant::kBufferBytes > 0 && walk_.tiles.contains(index)) {
      const Visit<C.listed> visit(parameters_.lists, index);
      scores_.fetch(problem_.features, shared_.operands(warp_), visit.tile() * C.tile_columns,
                    visit.is_masked());
    }
  }

  TILEWISE_INLINE void step(const Work& work, int member, int index, bool is_last) {
    Scores weights;
    Scores gradients;
    row_gradient_.pin();
    dv_.pin();
    columns_.wait_until_filled();
    const Visit<C.listed> visit(parameters_.lists, index);
    const typename Gradients::Place place = {visit.tile() * C.tile_columns,
                                             shared_.query_arrays(columns_.stage()),
                                             shared_.operands(warp_), visit.is_masked()};
    // Asked first: a load from shared memory waits for the products that are reading it.
    const bool has_huge = scores_.has_huge(place);
    tile::start_product_transposed(weights, held_rows_, rows(), columns());
    column_values_.wait_until_filled();
    if constexpr (C.differentiates) {
      tile::start_product_transposed(gradients, held_row_values_, row_values(), column_values());
    }
    tile::await<C.differentiates ? 1 : 0>(weights);
    scores_.transform(problem_, place, weights);
    if (visit.is_partial(walk_)) {
      tile::hide_outside(weights, visible(work).of, place.first_column);
    }
    if (visit.is_mixed()) {
      Gradients::hide_blocks(problem_, thread_rows(work, warp_), member, place, weights);
    }
    scores_.subtract_huge(problem_, place, has_huge, weights);
    scores_.exponentiate(problem_, place, weights);

    Rounded rounded;
    if constexpr (C.differentiates) {
      weights.pin();
      columns_.hold_back_waits();
      tile::await<0>(gradients);
      row_values_.release_if(is_last);
      if constexpr (!C.writes_dv) {
        column_values_.release();
      }
      scores_.differentiate(parameters_, place, weights, gradients);
      rounded.round_from(gradients);
      rounded.pin();
    }
    fetch_operands(C.is_ordered ? index - 1 : index + 1);
    accumulate(weights, rounded);
  }

  // dV's product covers the wait for the other warpgroup's dS, and dK's covers the store of dQ.
  TILEWISE_INLINE void accumulate(const Scores& weights, const Rounded& gradients) {
    if constexpr (C.adds_dq) {
      share(gradients);
    }
    if constexpr (C.writes_dv) {
      start_dv(weights);
    }
    tile::Accumulator<kDqColumns> dq;
    if constexpr (C.adds_dq) {
      start_dq(dq);
    }
    if constexpr (C.writes_rows) {
      tile::start_adding_product(row_gradient_, gradients, columns());
    }
    if constexpr (C.writes_dv) {
      tile::await<int{C.adds_dq} + int{C.writes_rows}>(dv_);
      column_values_.release();
    }
    if constexpr (C.adds_dq) {
      tile::await<C.writes_rows ? 1 : 0>(dq);
      exchange_.release();
      hand_over_dq(dq);
    }
    tile::await<0>(row_gradient_);
    columns_.release();
  }

  TILEWISE_INLINE void start_dv(const Scores& weights) {
    Rounded rounded;
    rounded.template round_from<Variant::kDropsWeights>(weights);
    rounded.pin();
    tile::start_adding_product(dv_, rounded, column_values());
  }

  // dQ sums over the keys of both warpgroups, so dS goes through shared memory.
  TILEWISE_INLINE void share(const Rounded& gradients) {
    exchange_.wait_until_empty();
    gradients.store(shared_.gradients()[group_]);
    ptx::fence_async_proxy();
    __syncwarp();
    exchange_.filled().arrive_as_warp();
  }

  TILEWISE_INLINE void start_dq(tile::Accumulator<kDqColumns>& dq) {
    constexpr bool kCutsQueries = C.cuts_queries();
    exchange_.wait_until_filled();
    tile::start_product_of_panels<C.kWarpgroups>(dq, shared_.gradients(), kCutsQueries ? group_ : 0,
                                                 shared_.rows(rows_.stage()),
                                                 kCutsQueries ? 0 : group_);
  }

  TILEWISE_INLINE void hand_over_dq(tile::Accumulator<kDqColumns>& dq) {
    scratch_.wait_until_filled();
    const DqStep step = C.finishes_dq() ? shared_.books().dq_step : DqStep::Add;
    if (!C.finishes_dq() || __builtin_expect(!ptx::any_lane(step != DqStep::Add), true)) {
      dq.store(shared_.scratch(warp_));
    } else {
      if (ptx::any_lane(step == DqStep::FinishSums)) {
        dq.add(shared_.scratch(warp_));
      }
      const float* offsets = shared_.query_arrays(columns_.stage()) + kOffset * C.tile_columns +
                             warp_ * tile::kWarpRows % C.tile_columns +
                             tile::fragment_row(ptx::fresh_lane(), 0);
      dq.scale_rows({problem_.scale.narrow, problem_.scale.narrow});
      dq.clear_rows({sees_nothing(offsets[0]), sees_nothing(offsets[8])});
      __syncwarp();
      tile::round_into(shared_.staged_dq(warp_), 0, dq);
    }
    release_scratch();
  }

  TILEWISE_INLINE void hand_over_rows(const Work& work) {
    if constexpr (C.stages_rows()) {
      const int first_row = warp_ % 4 * tile::kWarpRows;
      scores_.complete(problem_, visible(work), row_gradient_, dv_, [](const auto&, bool) {});
      if constexpr (C.writes_rows) {
        exchange_.wait_until_empty();  // every product that reads K is done
        tile::round_into(shared_.rows(rows_.stage())[group_], first_row, row_gradient_);
      }
      scratch_.wait_until_filled();
      if constexpr (C.writes_dv) {
        tile::round_into(shared_.staged_dv(group_), first_row, dv_);
      }
    } else {
      scratch_.wait_until_filled();
      write_gradients(parameters_, work, warp_, scores_, row_gradient_, dv_,
                      shared_.scratch(warp_));
    }
    release_scratch();
    rows_.advance();  // the writer releases them
  }

  TILEWISE_INLINE void release_scratch() {
    ptx::fence_async_proxy();
    __syncwarp();
    scratch_.release();
  }

  TILEWISE_INLINE const auto& rows() const { return shared_.rows(rows_.stage())[group_]; }
  TILEWISE_INLINE const auto& row_values() const {
    return shared_.row_values(row_values_.stage())[group_];
  }
  TILEWISE_INLINE const auto& columns() const { return shared_.columns(columns_.stage()); }
  TILEWISE_INLINE const auto& column_values() const {
    return shared_.column_values(column_values_.stage());
  }

  const BackwardParameters& parameters_;
  const core::AttentionProblem& problem_;
  const Shared shared_;
  const int warp_;  // among the consumers
  const int group_;
  tile::Cursor<C.row_stages> rows_;
  tile::Cursor<C.row_value_stages> row_values_;
  tile::Cursor<C.column_stages> columns_;
  tile::Cursor<C.column_value_stages> column_values_;
  tile::Cursor<1> exchange_;
  tile::Cursor<1> scratch_;

  core::TileWalk walk_;
  Gradients scores_;
  tile::RegisterTile<C.type, core::lesser(C.held_columns, C.head_dim)> held_rows_;
  tile::RegisterTile<C.type, core::lesser(C.held_columns, C.value_dim)> held_row_values_;
  tile::Accumulator<C.writes_rows ? C.head_dim : 0> row_gradient_;
  tile::Accumulator<C.writes_dv ? C.value_dim : 0> dv_;
};

}  // namespace tilewise::kernels::sm90
