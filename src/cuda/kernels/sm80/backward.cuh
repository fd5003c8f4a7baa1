// One pass of the backward kernel of FlashAttention-2's schedule. docs/warp-schedule.md derives it.
//
// For each tile, the warps of a group first share the columns of P and dS, and then, having
// exchanged those, the columns of the gradients.
#pragma once

#include "cuda/kernels/score_gradients.cuh"
#include "cuda/kernels/sm80/backward_tiles.cuh"
#include "cuda/kernels/work.cuh"
#include "cuda/tile/slices.cuh"
#include "cuda/tile/warp_products.cuh"

namespace tilewise::kernels::sm80 {

template <BackwardConfig C, class Variant>
class BackwardItem {
 public:
  TILEWISE_INLINE BackwardItem(const BackwardParameters& parameters, const BackwardWork& work,
                               core::u8* shared)
      : parameters_(parameters),
        problem_(parameters.problem.forward),
        work_(work),
        tiles_(parameters, work, shared),
        // Unlike a shuffle's result, this can be found again instead of being spilled.
        warp_(C.shares_gradients() ? ptx::warp() : static_cast<int>(threadIdx.x / 32)),
        group_(static_cast<int>(static_cast<core::u32>(warp_) % C.groups)),
        part_(C.parts == 1 ? 0 : warp_ / C.groups) {}

  TILEWISE_INLINE void run() {
    // In registers or in shared memory: whichever ptxas has been seen to manage without spills.
    const core::Range held = work_.walk.tiles;
    const core::Range& walk = C.parts == 4 ? held : work_.walk.tiles;
    const int heads = C.key_major ? int{parameters_.schedule.head_step} : 1;
    if (walk.size() > 0) {
      tiles_.load_rows();
      tiles_.load_columns(0, 0, visit_at(walk.begin).tile(), true);
    }
    for_each_row_tile([&](int index) {
      row_gradient_[index].clear();
      dv_[index].clear();
    });
    int stage = 0;
#pragma unroll 1
    for (int member = 0; member < heads; ++member) {
      begin_head(member);
#pragma unroll 1
      for (int at = walk.begin; at < walk.end; ++at, stage = C.stages - 1 - stage) {
        ptx::wait_for_async_copies();
        __syncthreads();
        step(stage, member, at, [&] {
          const bool ends_head = at + 1 == walk.end;
          tiles_.load_columns(C.stages - 1 - stage, member + int{ends_head},
                              visit_at(ends_head ? walk.begin : at + 1).tile(),
                              !ends_head || member + 1 < heads);
        });
      }
      if (is_scoring()) {
        for_each_row_tile([&](int index) { scores_[index].end_head(); });
      }
    }
    ptx::wait_for_async_copies();
    __syncthreads();
    for_each_row_tile([&](int index) {
      scores_[index].write(parameters_, rows_of(index), visible(index), row_gradient_[index],
                           dv_[index], tiles_.scratch(warp_), part_);
    });
  }

 private:
  using Scores = tile::Accumulator<C.score_columns()>;

  [[nodiscard]] TILEWISE_INLINE Visit<C.listed> visit_at(int at) const {
    return {parameters_.lists, at};
  }

  template <class Visitor>
  TILEWISE_INLINE static void for_each_row_tile(const Visitor& visit) {
#pragma unroll
    for (int index = 0; index < C.row_tiles; ++index) {
      visit(index);
    }
  }

  TILEWISE_INLINE void begin_head(int member) {
    const int head = work_.head + member;
    for_each_row_tile([&](int index) {
      scores_[index].begin_head(parameters_, rows_of(index), head, tiles_.query_tile(member, 0));
    });
    if (is_scoring()) {
      fetch_operands(work_.walk.tiles.begin);
    }
  }

  TILEWISE_INLINE void fetch_operands(int at) {
    if (Variant::kBufferBytes > 0 && at < work_.walk.tiles.end) {
      const Visit<C.listed> visit = visit_at(at);
      for_each_row_tile([&](int index) {
        scores_[index].fetch(problem_.features, operands(index),
                             visit.tile() * C.tile_columns + first_score(), visit.is_masked());
      });
    }
  }

  // With one stage, the next columns load beside dQ, which does not need them.
  template <class LoadNext>
  TILEWISE_INLINE void step(int stage, int member, int at, const LoadNext& load_next) {
    const Visit<C.listed> visit = visit_at(at);
    Scores weights[C.row_tiles];
    Scores gradients[C.row_tiles];
    if constexpr (C.stages == 2) {
      load_next();
    }
    if (is_scoring()) {
      multiply(weights, gradients, stage, member, visit);
      differentiate(weights, gradients, stage, visit);
      fetch_operands(at + 1);
    }
    if constexpr (C.parts > 1) {
      __syncthreads();
    }
    if constexpr (C.shares_weights()) {
      add<Variant::kDropsWeights>(dv_, weights, tiles_.weights(), tiles_.column_values(stage));
    }
    if constexpr (C.writes_rows) {
      add<false>(row_gradient_, gradients, tiles_.gradients(), tiles_.columns(stage));
    }
    if constexpr (C.stages == 1 || (C.adds_dq && C.parts == 1)) {
      __syncthreads();
    }
    if constexpr (C.stages == 1) {
      load_next();
    }
    if constexpr (C.adds_dq) {
      add_dq(tiles_.query_tile(member, visit.tile()));
    }
  }

  TILEWISE_INLINE void multiply(Scores (&weights)[C.row_tiles], Scores (&gradients)[C.row_tiles],
                                int stage, int member, Visit<C.listed> visit) {
    tile::multiply_by_rows<C.key_major>(weights, tiles_.left_rows(group_),
                                        tile::TileView(tiles_.columns(stage), first_score()));
    for_each_row_tile([&](int index) {
      scores_[index].transform(problem_, place(stage, visit, index), weights[index]);
    });
    if (visit.is_partial(work_.walk)) {
      for_each_row_tile([&](int index) {
        tile::hide_outside(weights[index], visible(index).of,
                           place(stage, visit, index).first_column);
      });
    }
    if (visit.is_mixed()) {
      for_each_row_tile([&](int index) {
        scores_[index].hide_blocks(problem_, rows_of(index), member, place(stage, visit, index),
                                   weights[index]);
      });
    }
    // Tiles of keys meet the same queries.
    bool any_is_huge = scores_[0].has_huge(place(stage, visit, 0));
    if constexpr (!C.key_major && C.row_tiles > 1) {
      any_is_huge |= scores_[1].has_huge(place(stage, visit, 1));
    }
    for_each_row_tile([&](int index) {
      scores_[index].subtract_huge(problem_, place(stage, visit, index), any_is_huge,
                                   weights[index]);
    });
    for_each_row_tile([&](int index) {
      scores_[index].exponentiate(problem_, place(stage, visit, index), weights[index]);
    });
    // Weights that are used up first leave registers for dP, but do not overlap with it.
    constexpr bool kStoresFirst = !C.adds_dq;
    if constexpr (C.shares_weights() && kStoresFirst) {
      share_weights(weights);
    }
    if constexpr (C.writes_dv && !C.shares_weights()) {
      add<Variant::kDropsWeights>(dv_, weights, tiles_.weights(), tiles_.column_values(stage));
    }
    if constexpr (C.differentiates) {
      tile::multiply_by_rows(gradients, tiles_.left_row_values(group_),
                             tile::TileView(tiles_.column_values(stage), first_score()));
    }
    if constexpr (C.shares_weights() && !kStoresFirst) {
      share_weights(weights);
    }
  }

  TILEWISE_INLINE void share_weights(const Scores (&weights)[C.row_tiles]) const {
    tile::store<Variant::kDropsWeights>(weights, own_view(tiles_.weights(), first_score()));
  }

  TILEWISE_INLINE void differentiate(Scores (&weights)[C.row_tiles],
                                     Scores (&gradients)[C.row_tiles], int stage,
                                     Visit<C.listed> visit) {
    if constexpr (C.differentiates) {
      for_each_row_tile([&](int index) {
        scores_[index].differentiate(parameters_, place(stage, visit, index), weights[index],
                                     gradients[index]);
      });
    }
    if constexpr (C.shares_gradients()) {
      tile::store(gradients, own_view(tiles_.gradients(), first_score()));
    }
  }

  template <bool kZeroesNegatives, int kColumns, class Shared, class Right>
  TILEWISE_INLINE void add(tile::Accumulator<kColumns> (&sums)[C.row_tiles],
                           const Scores (&own)[C.row_tiles], const Shared& exchanged,
                           const Right& right) const {
    if constexpr (C.parts == 1) {
      tile::add_product<kZeroesNegatives>(sums, own, tile::TileView(right));
    } else {
      tile::add_product(sums, own_view(exchanged, 0), tile::TileView(right, 0, part_ * kColumns));
    }
  }

  // The warps take the tile's dQ in pieces, which are as square as still gives each warp one.
  TILEWISE_INLINE void add_dq(core::i64 query_tile) const {
    constexpr int kArea = C.tile_columns * C.head_dim / C.warps();
    constexpr int kColumns = C.head_dim % 32 == 0 && kArea >= 512 ? 32 : 16;
    constexpr int kTiles = C.tile_columns % 32 == 0 && kArea >= 32 * kColumns ? 2 : 1;
    constexpr core::u32 kDown = C.tile_columns / (kTiles * tile::kWarpRows);
    constexpr core::u32 kPieces = kDown * C.head_dim / kColumns;
    constexpr int kTileFloats = C.tile_columns * core::round_up(C.head_dim, 64);
    float* slices = parameters_.tiles.dq_sums + query_tile * kTileFloats;
#pragma unroll 1
    for (core::u32 pass = 0; pass < kPieces; pass += C.warps()) {
      const core::u32 piece = pass + warp_;
      if (kPieces % C.warps() != 0 && piece >= kPieces) {
        break;
      }
      const core::u32 query = piece % kDown * kTiles * tile::kWarpRows;
      const core::u32 column = piece / kDown * kColumns;
      tile::Accumulator<kColumns> sums[kTiles] = {};
      tile::add_transposed_product(sums, tile::TileView(tiles_.gradients(), 0, query),
                                   tile::TileView(tiles_.rows(), 0, column));
      float* corner = slices + (column / 64 * C.tile_columns + query) * 64 + column % 64 * 16;
#pragma unroll
      for (int index = 0; index < kTiles; ++index) {
        tile::add_slice(sums[index], corner + index * QueryTiles::kSliceFloats);
      }
    }
  }

  TILEWISE_INLINE typename ScoreGradients<C, Variant>::Place place(int stage, Visit<C.listed> visit,
                                                                   int index) const {
    return {visit.tile() * C.tile_columns + first_score(), tiles_.arrays(stage) + first_score(),
            operands(index), visit.is_masked()};
  }

  [[nodiscard]] TILEWISE_INLINE bool is_scoring() const {
    return C.score_parts == C.parts || part_ < C.score_parts;
  }
  [[nodiscard]] TILEWISE_INLINE int first_score() const { return part_ * C.score_columns(); }

  template <class Tile>
  TILEWISE_INLINE tile::TileView<Tile> own_view(const Tile& shared, int first_column) const {
    return tile::TileView<Tile>(shared, group_ * C.warp_rows(), first_column);
  }

  [[nodiscard]] TILEWISE_INLINE tile::ThreadRows rows_of(int index) const {
    return thread_rows(work_, group_ * C.row_tiles + index);
  }

  // Few tiles need it, so it is not kept in registers.
  [[nodiscard]] TILEWISE_INLINE auto visible(int index) const {
    return ScoreGradients<C, Variant>::visible_from(problem_.band, rows_of(index));
  }

  TILEWISE_INLINE core::u8* operands(int index) const {
    return tiles_.operands() + (warp_ * C.row_tiles + index) * Variant::kBufferBytes;
  }

  const BackwardParameters& parameters_;
  const core::AttentionProblem& problem_;
  const Work& work_;
  const BackwardTiles<C> tiles_;
  const int warp_;
  const int group_;
  const int part_;

  ScoreGradients<C, Variant> scores_[C.row_tiles];
  tile::Accumulator<C.writes_rows ? C.head_dim / C.parts : 0> row_gradient_[C.row_tiles];
  tile::Accumulator<C.writes_dv ? C.value_dim / C.parts : 0> dv_[C.row_tiles];
};

template <BackwardConfig C, class Variant>
TILEWISE_INLINE void backward(const BackwardParameters& parameters) {
  extern __shared__ __align__(1024) core::u8 shared_memory[];
  const core::AttentionProblem& problem = parameters.problem.forward;
  const Schedule& schedule = parameters.schedule;
  ptx::wait_for_previous_kernel();
  const core::u32 turns = C.key_major ? 1 : schedule.turns();
#pragma unroll 1
  for (core::u32 turn = 0; turn < turns; ++turn) {
    BackwardWork work;
    if (find_work<C.listed, C.side()>(parameters, problem, blockIdx.x, turn, C.tile_rows(),
                                      C.tile_columns, work)) {
      BackwardTiles<C>::complete(parameters, work);
      BackwardItem<C, Variant>(parameters, keep_in_shared(work, shared_memory + C.work_offset()),
                               shared_memory)
          .run();
      __syncthreads();
    }
  }
}

}  // namespace tilewise::kernels::sm80
