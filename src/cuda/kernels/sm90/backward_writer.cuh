// The producer warp that takes results out of a pass that adds up dQ. It offers the consumers their
// scratch once for each step and once at an item's end, and sends on what they leave there.
//
// In an ordered pass, a tile's additions follow those of the keys before. So the first keys store
// their share instead, and the last ones take the sums back, add their own and round them.
#pragma once

#include "cuda/kernels/sm90/backward_shared.cuh"
#include "cuda/ptx/flags.cuh"
#include "cuda/tile/tma_store.cuh"

namespace tilewise::kernels::sm90 {

template <BackwardConfig C, class Shared>
class BackwardWriter {
 public:
  TILEWISE_INLINE BackwardWriter(const BackwardParameters& parameters, Shared shared)
      : parameters_(parameters),
        problem_(parameters.problem.forward),
        shared_(shared),
        rows_(shared.books().rows),
        reports_(shared.books().reports) {}

  TILEWISE_INLINE void run() {
    for_each_announced(shared_.books().work, [&](const Work& work) {
      if constexpr (C.is_ordered) {
        add_in_order(work);
        offer(DqStep::Add);
      } else {
        add_in_any_order(work);
      }
      write_rows(work);
    });
    if constexpr (C.is_ordered) {
      report({});
    }
  }

 private:
  using u32 = core::u32;
  static constexpr int kSliceBytes = QueryTiles::kSliceFloats * sizeof(float);

  TILEWISE_INLINE void add_in_any_order(const Work& work) {
    offer(DqStep::Add);
    for_each_step<C>(parameters_, work, [&](int member, int step) {
      float* sums = sums_of(work, member, Visit<C.listed>(parameters_.lists, step).tile());
      // One warpgroup is ahead, and need not wait until the other's share has left too.
#pragma unroll
      for (int group = 0; group < C.kWarpgroups; ++group) {
        wait_for_scratch(group);
        start_copies([&] { for_each_stretch(sums, group, ptx::bulk_add); });
        wait_until_read();
        scratch_offered(group).arrive_as_warp();
      }
      ++offers_taken_;
    });
    if (parameters_.relay.is_on()) {
      ptx::wait_for_bulk_writes();
      ptx::add_to_flag(parameters_.relay.added + work.slot, Relay::kRaised);
    }
  }

  // An item's flag counts the steps whose additions are done.
  TILEWISE_INLINE void add_in_order(const Work& work) {
    const core::Range after = tiles_of_neighbour(work, 1);
    const Neighbours found = {work.first_row > 0 ? tiles_of_neighbour(work, -1).end : 0,
                              after.size() > 0 ? after.begin : work.walk.tiles.end};
    if (ptx::elect_one()) {
      shared_.books().neighbours = found;
    }
    __syncwarp();
    int done_before = 0;
    for_each_step<C>(parameters_, work, [&](int member, int tile) {
      add_after_neighbour(work, member, tile, done_before);
    });
    // If offsets are nonsense, another sequence's item may be waiting for steps that never come.
    if (problem_.batch.packed()) {
      report({work.slot, Progress::kAll});
    }
  }

  TILEWISE_INLINE void add_after_neighbour(const Work& work, int member, int tile,
                                           int& done_before) {
    const Neighbours& neighbours = shared_.books().neighbours;
    const int heads = parameters_.schedule.head_step;
    const int needed = (neighbours.end_before - 1 - tile) * heads + member + 1;
    const bool is_first = needed <= 0;
    const bool finishes = C.finishes_dq() && tile < neighbours.begin_after;
    if (!finishes || is_first) {
      offer(finishes ? DqStep::Finish : DqStep::Add);
    }
    while (done_before < needed) {
      done_before = ptx::read_flag(parameters_.relay.added + work.slot - 1);
      ptx::fence_global_proxies();
    }
    float* sums = sums_of(work, member, tile);
    if (finishes && !is_first) {
      offer_with(sums);
    }
    take_scratch();
    start_copies([&] {
      if (finishes) {
        store_dq(work, member, tile);
      } else if (is_first) {
        for_each_stretch(sums, 0, ptx::bulk_store);
        for_each_stretch(sums, 1, ptx::bulk_store);
      } else {
        for_each_stretch(sums, 0, ptx::bulk_add);
        for_each_stretch(sums, 1, ptx::bulk_add);
      }
    });
    if (finishes && !is_first) {
      discard(sums);
    }
    ptx::wait_for_bulk_writes();
    __syncwarp();
    if (tile >= neighbours.begin_after) {
      report({work.slot, (work.walk.tiles.end - 1 - tile) * heads + member + 1});
    }
  }

  // Sums that have been taken back need never be written to memory.
  TILEWISE_INLINE static void discard(const float* sums) {
    constexpr int kLineFloats = 32;
#pragma unroll
    for (int line = 0; line < C.kWarps * QueryTiles::kSliceFloats / kLineFloats;
         line += ptx::kWarpThreads) {
      ptx::discard_line(sums + (line + ptx::fresh_lane()) * kLineFloats);
    }
  }

  [[nodiscard]] TILEWISE_INLINE core::Range tiles_of_neighbour(const Work& work, int side) const {
    const Work neighbour = {.sequence = work.sequence,
                            .first_row = work.first_row + side * C.tile_rows()};
    return parameters_.schedule
        .walk<Side::Keys>(problem_.band, neighbour, C.tile_rows(), C.tile_columns)
        .tiles;
  }

  TILEWISE_INLINE void report(const Progress& progress) {
    reports_.wait_until_empty();
    if (ptx::elect_one()) {
      shared_.books().progress[reports_.stage()] = progress;
      reports_.filled().arrive();
    }
    __syncwarp();
    reports_.advance();
  }

  TILEWISE_INLINE void write_rows(const Work& work) {
    const core::BackwardProblem& problem = parameters_.problem;
    take_scratch();
    start_copies([&] {
#pragma unroll 1
      for (int group = 0; group < (C.stages_rows() ? C.kWarpgroups : 0); ++group) {
        const tile::RowSpan rows =
            result_rows<C>(parameters_, work, group * tile::kWarpgroupRows, tile::kWarpgroupRows);
        if constexpr (C.writes_dv) {
          tile::store_with_tma(shared_.staged_dv(group), &parameters_.dv_map, problem.dv, rows);
        }
        if constexpr (C.writes_rows) {
          tile::store_with_tma(shared_.rows(rows_.stage())[group], &parameters_.row_gradient_map,
                               problem.dk, rows);
        }
      }
    });
    wait_until_read();
    rows_.release();
  }

  TILEWISE_INLINE void store_dq(const Work& work, int member, int tile) const {
#pragma unroll 1
    for (int warp = 0; warp < C.kWarps; ++warp) {
      const int first = tile * C.tile_columns + warp * tile::kWarpRows % C.tile_columns;
      tile::store_with_tma(shared_.staged_dq(warp), &parameters_.dq_map, parameters_.problem.dq,
                           {work.batch, work.head + member, work.sequence.q_start + first,
                            min(work.sequence.queries - first, tile::kWarpRows)},
                           warp * tile::kWarpRows / C.tile_columns * tile::kPanelColumns);
    }
  }

  TILEWISE_INLINE void offer(DqStep step) {
    if (ptx::elect_one()) {
      if constexpr (C.finishes_dq()) {
        shared_.books().dq_step = step;
      }
      scratch_offered(0).arrive();
      scratch_offered(1).arrive();
    }
    __syncwarp();
  }

  TILEWISE_INLINE void offer_with(float* sums) {
    if (ptx::elect_one()) {
      shared_.books().dq_step = DqStep::FinishSums;
#pragma unroll
      for (int group = 0; group < C.kWarpgroups; ++group) {
        scratch_offered(group).arrive_expecting(4 * bytes_of_slice(group));
        for_each_stretch(sums, group, [&](float* global, u32 shared, int bytes) {
          ptx::bulk_load(shared, global, bytes, scratch_offered(group));
        });
      }
    }
    __syncwarp();
  }

  [[nodiscard]] TILEWISE_INLINE ptx::Barrier& scratch_offered(int group) const {
    return shared_.books().scratch[group].filled[0];
  }

  TILEWISE_INLINE void wait_for_scratch(int group) const {
    shared_.books().scratch[group].emptied[0].wait(offers_taken_ % 2);
  }

  TILEWISE_INLINE void take_scratch() {
    wait_for_scratch(0);
    wait_for_scratch(1);
    ++offers_taken_;
  }

  template <class Copy>
  TILEWISE_INLINE static void start_copies(const Copy& copy) {
    if (ptx::elect_one()) {
      copy();
      ptx::commit_bulk_group();
    }
    __syncwarp();
  }

  TILEWISE_INLINE static void wait_until_read() {
    ptx::wait_for_bulk_reads();
    __syncwarp();
  }

  [[nodiscard]] TILEWISE_INLINE float* sums_of(const Work& work, int member, int tile) const {
    const QueryTiles& tiles = parameters_.tiles;
    return tiles.slice_of(tiles.first_of(problem_, work, work.head + member) + tile, 0);
  }

  TILEWISE_INLINE static constexpr int bytes_of_slice(int group) {
    return tile::kWarpRows * C.dq_columns(group) * sizeof(float);
  }

  // Calls copy(address in `sums`, address in the scratch, bytes) for what a warpgroup fills.
  template <class Copy>
  TILEWISE_INLINE void for_each_stretch(float* sums, int group, const Copy& copy) const {
    const int slices = bytes_of_slice(group) == kSliceBytes ? 4 : 1;
#pragma unroll
    for (int warp = 4 * group; warp < 4 * group + 4; warp += slices) {
      copy(sums + warp * QueryTiles::kSliceFloats, ptx::shared_address(shared_.scratch(warp)),
           slices * bytes_of_slice(group));
    }
  }

  const BackwardParameters& parameters_;
  const core::AttentionProblem& problem_;
  const Shared shared_;
  u32 offers_taken_ = 0;
  tile::Cursor<C.row_stages> rows_;
  tile::Cursor<2> reports_;
};

}  // namespace tilewise::kernels::sm90
