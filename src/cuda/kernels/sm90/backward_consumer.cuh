// A consumer warpgroup of a backward pass: 64 rows against one tile of columns after another.
// BackwardConfig says what rows and columns are. For each tile,
//
//   P  = the weights, rebuilt from rows * columns^T      dV           += P * column values
//   dP = row values * column values^T                    row gradient += dS * columns
//   dS = P * (dP - delta)                                dQ           += dS^T * rows
#pragma once

#include "cuda/kernels/sm90/backward_shared.cuh"
#include "cuda/kernels/sm90/query_values.cuh"
#include "cuda/tile/softmax.cuh"
#include "cuda/tile/store.cuh"

namespace tilewise::kernels::sm90 {

template <BackwardConfig C, class Variant, class Shared>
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
        exchange_(shared.books().gradients) {}

  TILEWISE_INLINE void run() {
    for_each_announced(shared_.books().work, [&](const Work& work) {
      walk_ = uniform_walk(work);
      row_gradient_.clear();
      dv_.clear();
      rows_.wait_until_filled();
      if constexpr (C.differentiates) {
        row_values_.wait_until_filled();
        row_values_.release_if(walk_.tiles.size() == 0);
      }
      const int heads = C.key_major ? parameters_.schedule.head_step : 1;
#pragma unroll 1
      for (int member = 0; member < heads; ++member) {
        begin_head(work, member);
#pragma unroll 1
        for (int tile = walk_.tiles.begin; tile < walk_.tiles.end; ++tile) {
          step(tile, member == heads - 1 && tile == walk_.tiles.end - 1);
        }
        variant_.end_gradient();
      }
      rows_.release();
      write_gradients(work);
    });
    if constexpr (C.adds_dq) {
      ptx::wait_for_bulk_writes();
    }
  }

 private:
  using Scores = tile::Accumulator<C.tile_columns>;
  using Rounded = tile::RegisterTile<C.type, C.tile_columns>;
  static constexpr bool kScalesFirst = C.scales_first || Variant::kTransformsScores;

  TILEWISE_INLINE void begin_head(const Work& work, int member) {
    tile::ThreadRows rows = thread_rows(work, warp_);
    const int head = work.head + member;
    rows.head[0] = rows.head[1] = head;
    visible_[0] = visible_from(rows, 0);
    visible_[1] = visible_from(rows, 1);
    first_query_tile_ = parameters_.tiles.first_of(problem_, work, head);
    if constexpr (!C.key_major) {
      queries_.begin(parameters_.tiles, first_query_tile_, rows);
    }
    variant_.begin(problem_, rows);
    variant_.begin_gradient(parameters_.targets, rows);
    fetch_operands(walk_.tiles.begin);
  }

  [[nodiscard]] TILEWISE_INLINE core::Range visible_from(const tile::ThreadRows& rows,
                                                         int half) const {
    const int index = rows.index[half];
    if constexpr (C.key_major) {
      const bool exists = rows.exists[half] && index < rows.sequence.keys;
      return exists ? problem_.band.queries(rows.sequence, index) : core::Range{};
    } else {
      return problem_.band.keys(rows.sequence, index);
    }
  }

  TILEWISE_INLINE void fetch_operands(int tile) {
    if (Variant::kBufferBytes > 0 && tile < walk_.tiles.end) {
      variant_.fetch(problem_.features, shared_.operands(warp_), tile * C.tile_columns);
    }
  }

  TILEWISE_INLINE void step(int tile, bool is_last) {
    Scores weights;
    Scores gradients;
    row_gradient_.pin();
    dv_.pin();
    columns_.wait_until_filled();
    tile::start_product_transposed(weights, shared_.rows(rows_.stage())[group_], columns());
    column_values_.wait_until_filled();
    if constexpr (C.differentiates) {
      tile::start_product_transposed(gradients, shared_.row_values(row_values_.stage())[group_],
                                     column_values());
    }
    tile::await<C.differentiates ? 1 : 0>(weights);
    rebuild_weights(weights, tile);

    Rounded rounded;
    if constexpr (C.differentiates) {
      weights.pin();
      columns_.hold_back_waits();
      tile::await<0>(gradients);
      row_values_.release_if(is_last);
      if constexpr (!C.writes_dv) {
        column_values_.release();
      }
      differentiate(weights, gradients, tile);
      rounded.round_from(gradients);
      rounded.pin();
    }
    fetch_operands(tile + 1);
    accumulate(weights, rounded, tile);
  }

  // dV's product covers the wait for the other warpgroup's dS, and dK's covers the store of dQ.
  TILEWISE_INLINE void accumulate(const Scores& weights, const Rounded& gradients, int tile) {
    if constexpr (C.adds_dq) {
      share(gradients);
    }
    if constexpr (C.writes_dv) {
      start_dv(weights);
    }
    tile::Accumulator<tile::kPanelColumns> dq;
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
      tile::add_slice_to_global(dq, parameters_.tiles.slice_of(first_query_tile_ + tile, warp_),
                                shared_.scratch(warp_));
    }
    tile::await<0>(row_gradient_);
    columns_.release();
  }

  TILEWISE_INLINE void rebuild_weights(Scores& scores, int tile) {
    const float* staged = shared_.query_arrays(columns_.stage());
    const float scale = problem_.scale.narrow;
    if constexpr (kScalesFirst) {
      scores.scale_rows({scale, scale});
    }
    variant_.apply(problem_.features, shared_.operands(warp_), scores, tile * C.tile_columns);
    if (walk_.partial(tile)) {
      tile::hide_outside(scores, visible_, tile * C.tile_columns);
    }

    // As in the forward pass, a huge maximum is subtracted exactly, not in the FMA below.
    any_is_huge_ = queries_.any_is_huge(staged);
    float log2_scale = scale * tile::kLog2E;
    if (kScalesFirst || __builtin_expect(any_is_huge_, false)) {
      scores.for_each([&](float& score, int half, int element) {
        score = (kScalesFirst ? score : score * scale) - queries_.at(staged, kExact, half, element);
      });
      log2_scale = tile::kLog2E;
    }
    scores.for_each([&](float& score, int half, int element) {
      score =
          ptx::exp2_approx(fmaf(score, log2_scale, -queries_.at(staged, kOffset, half, element)));
    });
    variant_.drop(problem_.features, scores, tile * C.tile_columns);
  }

  // Turns dP into the gradient of the scaled scores.
  TILEWISE_INLINE void differentiate(Scores& weights, Scores& gradients, int tile) {
    const float* staged = shared_.query_arrays(columns_.stage());
    if (__builtin_expect(any_is_huge_, false)) {
      gradients.for_each([&](float& gradient, int half, int element) {
        gradient = is_one_hot(queries_.at(staged, kOffset, half, element)) ? 0 : gradient;
      });
    }
    const float gain = Variant::gain(problem_.features);
    gradients.for_each([&](float& gradient, int half, int element) {
      const float weight = weights.at(half, element);
      const float delta = queries_.at(staged, kDelta, half, element);
      if constexpr (Variant::kDropsWeights) {
        gradient = fabsf(weight) * fmaf(weight > 0 ? gradient : 0, gain, -delta);
      } else {
        gradient = weight * (gradient - delta);
      }
    });
    variant_.backpropagate(problem_.features, parameters_.targets, shared_.operands(warp_),
                           gradients, tile * C.tile_columns);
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

  // Each warpgroup takes a 64 x 64 half of the tile's dQ, cut across whichever side is 128 long.
  TILEWISE_INLINE void start_dq(tile::Accumulator<tile::kPanelColumns>& dq) {
    constexpr bool kCutsQueries = C.tile_columns == 2 * tile::kPanelColumns;
    exchange_.wait_until_filled();
    tile::start_product_of_panels<C.kWarpgroups>(dq, shared_.gradients(), kCutsQueries ? group_ : 0,
                                                 shared_.rows(rows_.stage()),
                                                 kCutsQueries ? 0 : group_);
  }

  TILEWISE_INLINE void write_gradients(const Work& work) {
    const core::BackwardProblem& backward = parameters_.problem;
    tile::ThreadRows rows = thread_rows(work, warp_);
    bool is_blind[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if constexpr (C.key_major) {
        is_blind[half] = visible_[half].size() == 0;
        rows.head[half] = work.head / parameters_.schedule.head_step;
      } else {
        is_blind[half] = sees_nothing(queries_.at(nullptr, kOffset, half, 0));
      }
    }
    if constexpr (C.adds_dq) {
      tile::reclaim_slice();
    }
    if constexpr (C.writes_dv) {
      write(dv_, Variant::gain(problem_.features), rows, is_blind, backward.dv, problem_.value_dim);
    }
    if constexpr (C.writes_rows) {
      write(row_gradient_, problem_.scale.narrow, rows, is_blind,
            C.key_major ? backward.dk : backward.dq, problem_.head_dim);
    }
  }

  template <class Gradient>
  TILEWISE_INLINE void write(Gradient& gradient, float factor, const tile::ThreadRows& rows,
                             const bool (&is_blind)[2], const core::Strided& target, int columns) {
    gradient.scale_rows({factor, factor});
    gradient.clear_rows(is_blind);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row =
          (C.key_major ? rows.sequence.k_start : rows.sequence.q_start) + rows.index[half];
      tile::store_row<C.type, C.stores_vectors, C.scratch_bytes()>(
          gradient, half, target.at<core::u16>(rows.batch, rows.head[half], row),
          rows.exists[half] ? columns : 0, target.column_stride, shared_.scratch(warp_));
    }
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

  core::TileWalk walk_;
  core::Range visible_[2];
  core::i64 first_query_tile_ = 0;
  QueryValues<C.key_major, C.tile_columns> queries_;
  bool any_is_huge_ = false;  // among the current tile's queries
  Variant variant_;
  tile::Accumulator<C.writes_rows ? C.head_dim : 0> row_gradient_;
  tile::Accumulator<C.writes_dv ? C.value_dim : 0> dv_;
};

}  // namespace tilewise::kernels::sm90
