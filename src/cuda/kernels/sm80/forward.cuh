// The forward kernel of FlashAttention-2's schedule. docs/warp-schedule.md derives it.
//
// A block keeps a tile of queries and has one buffer each for K and V: V arrives during Q K^T, and
// the next K during the softmax and P V.
#pragma once

#include "cuda/kernels/forward_results.cuh"
#include "cuda/kernels/sm80/forward_config.hpp"
#include "cuda/tile/global_rows.cuh"
#include "cuda/tile/paged_keys.cuh"
#include "cuda/tile/softmax.cuh"
#include "cuda/tile/warp_products.cuh"

namespace tilewise::kernels::sm80 {

template <ForwardConfig C, class Variant>
class ForwardItem {
 public:
  TILEWISE_INLINE ForwardItem(const ForwardParameters& parameters, const Work& work,
                              core::u8* shared)
      : parameters_(parameters),
        problem_(parameters.problem),
        work_(work),
        shared_(shared),
        warp_(static_cast<int>(threadIdx.x / ptx::kWarpThreads)),
        group_(warp_ / C.parts) {}

  TILEWISE_INLINE void run() {
    const core::Range steps = uniform_walk(work_).tiles;
    begin_loading(visit_at(steps.begin).tile());
    begin_rows();
    fetch_operands(visit_at(steps.begin));
#pragma unroll 1
    for (int step = steps.begin; step < steps.end; ++step) {
      const Visit<C.listed> visit = visit_at(step);
      // Testing once leaves no branch between the loads and the products that hide them.
      if (__builtin_expect(own_tiles_.contains(visit.tile()), true)) {
        Scores scores[C.row_tiles];
        await_keys(visit.tile());
        score(scores, visit);
        await_values(step, steps.end);
        weigh(scores, visit);
        tile::add_product<Variant::kDropsWeights>(output_, scores,
                                                  tile::TileView(values(), 0, first_column()));
      } else {
        await_keys(visit.tile());
        await_values(step, steps.end);
      }
    }
    write();
  }

 private:
  using Queries = tile::SharedTile<C.type, C.tile_rows(), C.head_dim>;
  using Keys = tile::SharedTile<C.type, C.tile_columns, C.head_dim>;
  using Values = tile::SharedTile<C.type, C.tile_columns, C.value_dim>;
  using Scores = tile::Accumulator<C.tile_columns>;
  static constexpr bool kScalesFirst = C.scales_first || Variant::kTransformsScores;

  using Rows = tile::ConsecutiveRows<tile::Stored<C.type>>;

  [[nodiscard]] TILEWISE_INLINE Visit<C.listed> visit_at(int step) const {
    return {parameters_.lists, step};
  }

  [[nodiscard]] TILEWISE_INLINE Rows rows_from(const core::Strided& tensor, int tile) const {
    const int first = tile * C.tile_columns;
    return Rows(
        tensor.at<tile::Stored<C.type>>(work_.batch, kv_head_, work_.sequence.k_start + first),
        tensor.row_stride, work_.sequence.keys - first);
  }

  TILEWISE_INLINE void begin_loading(int tile) {
    load_queries();
    kv_head_ = parameters_.schedule.kv_head_of(work_);
    if constexpr (!C.paged) {
      next_keys_ = rows_from(problem_.k, tile);
      next_values_ = rows_from(problem_.v, tile);
    }
    load_tile(keys(), problem_.k, problem_.head_dim, next_keys_, tile);
  }

  TILEWISE_INLINE void await_keys(int tile) {
    tile::finish_loading<C.threads(), C.kv_type>(keys());
    ptx::named_barrier_sync(0, C.threads());
    load_tile(values(), problem_.v, problem_.value_dim, next_values_, tile);
  }

  TILEWISE_INLINE void await_values(int step, int end) {
    tile::finish_loading<C.threads(), C.kv_type>(values());
    ptx::named_barrier_sync(0, C.threads());
    if (step + 1 < end) {
      const Visit<C.listed> next = visit_at(step + 1);
      load_tile(keys(), problem_.k, problem_.head_dim, next_keys_, next.tile());
      fetch_operands(next);
    }
  }

  TILEWISE_INLINE void load_queries() {
    const auto source_of = [&](int further) {
      const int row = work_.first_row + tile::own_row() + further;
      return tile::RowSource{query_address<C>(parameters_, work_, min(row, work_.rows - 1)),
                             row < work_.rows};
    };
    if constexpr (C.rows_stay_global) {
      global_queries_ = tile::GlobalRows::of(problem_.q, problem_.head_dim, group_, source_of);
    } else {
      tile::start_loading<C.threads(), C.q_granule, C.type>(queries(), problem_.q,
                                                            problem_.head_dim, source_of);
    }
  }

  template <class Tile>
  TILEWISE_INLINE void load_tile(Tile& into, const core::Strided& tensor, int columns, Rows& next,
                                 int tile) const {
    if constexpr (C.paged) {
      const core::Pages& pages = problem_.pages;
      const auto keys = tile::PagedKeys::of(problem_.band, work_.sequence, work_.batch, kv_head_);
      const int first = tile * C.tile_columns + tile::own_row();
      tile::start_loading<C.threads(), C.kv_granule, C.kv_type>(
          into, tensor, columns, [&](int further) {
            const core::Slot slot = pages.checked(keys.look_up(pages, first + further));
            return tile::RowSource{
                tensor.at<tile::Stored<C.kv_type>>(slot.page, kv_head_, slot.offset),
                slot.exists()};
          });
    } else if constexpr (C.listed) {
      tile::start_loading<C.threads(), C.kv_granule, C.type>(into, tensor, columns,
                                                             rows_from(tensor, tile));
    } else {
      tile::start_loading<C.threads(), C.kv_granule, C.type>(into, tensor, columns, next);
      next.advance(C.tile_columns);
    }
  }

  // A warp has its own walk, which is shorter than the block's at the edges of the band.
  TILEWISE_INLINE void begin_rows() {
#pragma unroll
    for (int index = 0; index < C.row_tiles; ++index) {
      variants_[index].begin(problem_, aligned_rows(index));
      output_[index].clear();
    }
    const core::TileWalk walk =
        core::walk_between(ptx::from_lane(visible(0, 0), 0),
                           ptx::from_lane(visible(C.row_tiles - 1, 1), 31), C.tile_columns);
    const bool has_rows = work_.first_row + group_ * C.warp_rows() < work_.rows;
    own_tiles_ = {walk.tiles.begin, ptx::uniform(has_rows ? walk.tiles.end : 0)};
  }

  [[nodiscard]] TILEWISE_INLINE tile::ThreadRows aligned_rows(int index) const {
    tile::ThreadRows rows = rows_of(index);
    if (C.takes_shares && work_.first_place >= 0) {
      align_with_members(problem_, work_.first_place, rows);
    }
    return rows;
  }

  // Few tiles need it, so it is not kept in registers.
  [[nodiscard]] TILEWISE_INLINE core::Range visible(int index, int half) const {
    const tile::ThreadRows rows = aligned_rows(index);
    return problem_.band.keys(rows.sequence, rows.index[half]);
  }

  TILEWISE_INLINE void fetch_operands(Visit<C.listed> visit) {
#pragma unroll
    for (int index = 0; index < C.row_tiles; ++index) {
      variants_[index].fetch(problem_.features, operands(index), visit.tile() * C.tile_columns,
                             visit.is_masked());
    }
  }

  TILEWISE_INLINE void score(Scores (&scores)[C.row_tiles], Visit<C.listed> visit) {
    if constexpr (C.rows_stay_global) {
      tile::multiply_by_rows(scores, global_queries_, tile::TileView(keys()));
    } else {
      tile::multiply_by_rows(scores, tile::TileView(queries(), group_ * C.warp_rows()),
                             tile::TileView(keys()));
    }
#pragma unroll
    for (int index = 0; index < C.row_tiles; ++index) {
      if constexpr (kScalesFirst) {
        scores[index].scale_rows({problem_.scale.narrow, problem_.scale.narrow});
      }
      variants_[index].apply(problem_.features, operands(index), scores[index],
                             visit.tile() * C.tile_columns, visit.is_masked());
    }
  }

  TILEWISE_INLINE void weigh(Scores (&scores)[C.row_tiles], Visit<C.listed> visit) {
    const int first_key = visit.tile() * C.tile_columns;
    if (__builtin_expect(visit.is_partial(work_.walk), false)) {
#pragma unroll
      for (int index = 0; index < C.row_tiles; ++index) {
        tile::hide_outside(scores[index], {visible(index, 0), visible(index, 1)}, first_key);
      }
    }
    if (visit.is_mixed()) {
#pragma unroll
      for (int index = 0; index < C.row_tiles; ++index) {
        hide_unlisted<false>(scores[index], problem_.blocks, rows_of(index), first_key);
      }
    }
    float max[C.row_tiles][2];
    float shrink[C.row_tiles][2];
    bool has_grown = false;
    const float scale = kScalesFirst ? 1.0F : problem_.scale.narrow;
#pragma unroll
    for (int index = 0; index < C.row_tiles; ++index) {
      softmax_[index].raise_max(scores[index], scale, max[index], shrink[index]);
      has_grown = has_grown || shrink[index][0] != 1 || shrink[index][1] != 1;
    }
    float offsets[C.row_tiles][2];
    tile::find_offsets<C.row_tiles>(scores, {scale, scale}, max, offsets);
    if (ptx::any_lane(has_grown)) {
#pragma unroll
      for (int index = 0; index < C.row_tiles; ++index) {
        output_[index].scale_rows(shrink[index]);
      }
    }
    // No branch follows, so the exponentials can be spread among the next product's steps.
#pragma unroll
    for (int index = 0; index < C.row_tiles; ++index) {
      softmax_[index].exponentiate(scores[index], scale, offsets[index], shrink[index]);
      variants_[index].drop(problem_.features, scores[index], first_key);
    }
  }

  TILEWISE_INLINE void write() {
    core::u8* scratch = keys().bytes + warp_ * C.scratch_bytes();
#pragma unroll
    for (int index = 0; index < C.row_tiles; ++index) {
      write_rows<C, Variant>(parameters_, work_, rows_of(index),
                             {softmax_[index].statistics(0), softmax_[index].statistics(1)},
                             output_[index], scratch, first_column());
    }
  }

  [[nodiscard]] TILEWISE_INLINE tile::ThreadRows rows_of(int index) const {
    return thread_rows(work_, group_ * C.row_tiles + index, pack_of<C>(parameters_));
  }

  [[nodiscard]] TILEWISE_INLINE int first_column() const {
    return static_cast<int>(static_cast<core::u32>(warp_) % C.parts) * (C.value_dim / C.parts);
  }

  TILEWISE_INLINE Queries& queries() const { return *reinterpret_cast<Queries*>(shared_); }
  TILEWISE_INLINE Keys& keys() const { return *reinterpret_cast<Keys*>(shared_ + C.k_offset()); }
  TILEWISE_INLINE Values& values() const {
    return *reinterpret_cast<Values*>(shared_ + C.v_offset());
  }
  TILEWISE_INLINE core::u8* operands(int index) const {
    return shared_ + C.operands_offset() + (warp_ * C.row_tiles + index) * Variant::kBufferBytes;
  }

  const ForwardParameters& parameters_;
  const core::AttentionProblem& problem_;
  const Work& work_;
  core::u8* const shared_;
  const int warp_;
  const int group_;

  core::Range own_tiles_;
  tile::GlobalRows global_queries_;
  int kv_head_ = 0;
  Rows next_keys_, next_values_;
  Variant variants_[C.row_tiles];
  tile::OnlineSoftmax softmax_[C.row_tiles];
  tile::Accumulator<C.value_dim / C.parts> output_[C.row_tiles];
};

template <ForwardConfig C, class Variant>
TILEWISE_INLINE void forward(const ForwardParameters& parameters) {
  extern __shared__ __align__(1024) core::u8 shared_memory[];
  if constexpr (C.paged) {
    ptx::wait_for_previous_kernel();
  }
  // Every warp finds the same work for itself.
  for_each_forward_work<C, false>(parameters, [&](const Work& work) {
    ForwardItem<C, Variant>(parameters, keep_in_shared(work, shared_memory + C.work_offset()),
                            shared_memory)
        .run();
    __syncthreads();
  });
}

}  // namespace tilewise::kernels::sm80
