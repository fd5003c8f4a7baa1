// The producer warpgroup of a backward pass. One warp claims work and streams the columns, one
// streams the column values, one loads the rows, and one writes results if the pass adds up dQ.
// In an ordered pass the first streams both, and the second tells other blocks how far this one is.
#pragma once

#include "cuda/kernels/sm90/backward_twins.cuh"
#include "cuda/kernels/sm90/backward_writer.cuh"
#include "cuda/ptx/flags.cuh"
#include "cuda/tile/loaders.cuh"

namespace tilewise::kernels::sm90 {

template <BackwardConfig C, class Shared>
class BackwardProducer {
 public:
  TILEWISE_INLINE BackwardProducer(const BackwardParameters& parameters, Shared shared)
      : parameters_(parameters),
        problem_(parameters.problem.forward),
        shared_(shared),
        value_stages_(shared.books().column_values) {}

  TILEWISE_INLINE void run(int warp) {
    if (warp == 0) {
      claim_work_and_load_columns();
    } else if (warp == 1) {
      if constexpr (C.is_ordered) {
        publish_progress();
      } else {
        load_column_values();
      }
    } else if (warp == 2) {
      load_rows();
    } else if constexpr (C.has_writer()) {
      BackwardWriter<C, Shared>(parameters_, shared_).run();
    } else if constexpr (!C.adds_dq) {
      allow_next_pass();
    }
  }

 private:
  // It needs only the prepared queries, so it may fill the multiprocessors that this one leaves.
  TILEWISE_INLINE void allow_next_pass() const {
    if (!parameters_.follows_pass) {
      ptx::wait_for_previous_kernel();
    }
    ptx::allow_next_kernel();
  }

  // Without a relay, the kernel before also zeroes the counters and flags.
  TILEWISE_INLINE void wait_unless_relayed() const {
    if (C.key_major && !parameters_.relay.is_on() && !parameters_.follows_pass) {
      ptx::wait_for_previous_kernel();
    }
  }

  TILEWISE_INLINE void claim_work_and_load_columns() {
    const Schedule& schedule = parameters_.schedule;
    WorkQueue& queue = shared_.books().work;
    WorkCursor slots(queue.barriers);
    tile::Cursor<C.column_stages> stages(shared_.books().columns);
    if constexpr (C.is_ordered) {
      wait_unless_relayed();
    }
    const auto take = [&](core::u32 rank) {
      const core::u32 turns = C.key_major ? 1 : schedule.turns();
#pragma unroll 1
      for (core::u32 turn = 0; turn < turns; ++turn) {
        Work work;
        if constexpr (C.has_writer()) {
          const core::u32 item = item_at<C.listed>(parameters_.lists, rank);
          work.slot = static_cast<int>(schedule.tile_number<Side::Keys>(item));
        }
        if (!find_work<C.listed, C.side()>(parameters_, problem_, rank, turn, C.tile_rows(),
                                           C.tile_columns, work)) {
          wait_unless_relayed();
          flag_as_added(work.slot);
        } else {
          const Work& announced = queue.slots[slots.stage()];
          announce(queue, slots, work);
          __syncwarp();
          wait_unless_relayed();
          if (C.key_major && !C.has_twins() && parameters_.relay.is_on()) {
            wait_until_prepared(announced);
          }
          load_columns(announced, stages);
        }
      }
    };
    if constexpr (C.has_twins()) {
      for_each_claimed_by_twins(schedule.items(), parameters_.claimed_items, shared_.books().twins,
                                take);
    } else {
      // An ordered item waits for earlier ones, and a later pass for free multiprocessors.
      const bool claims_first = C.is_ordered || (!C.adds_dq && parameters_.follows_pass &&
                                                 parameters_.claimed_items != nullptr);
      for_each_claimed(schedule.items(), parameters_.claimed_items, take, claims_first,
                       C.adds_dq && !C.is_ordered ? &shared_.books().last_rank : nullptr);
    }
    announce(queue, slots, Work{});
    // This kernel may not have waited yet, and the next waits only for this one.
    ptx::wait_for_previous_kernel();
  }

  TILEWISE_INLINE void flag_as_added(int flag) const {
    if constexpr (C.is_ordered) {
      ptx::set_flag(parameters_.relay.added + flag, Progress::kAll);
      __syncwarp();
    } else if (C.has_writer() && parameters_.relay.is_on()) {
      ptx::add_to_flag(parameters_.relay.added + flag, Relay::kRaised);
    }
  }

  TILEWISE_INLINE void wait_until_prepared(const Work& work) const {
    // A list's tiles are among those of the band.
    const core::Range tiles =
        C.listed ? parameters_.schedule
                       .walk<Side::Keys>(problem_.band, work, C.tile_rows(), C.tile_columns)
                       .tiles
                 : work.walk.tiles;
    const core::u32* flags = parameters_.relay.prepared + tiles.begin +
                             parameters_.tiles.first_of(problem_, work, work.head);
#pragma unroll 1
    for (int member = 0; member < parameters_.schedule.head_step; ++member) {
      ptx::wait_for_flags(flags, tiles.size(), Relay::kRaised);
      flags += parameters_.tiles.per_strip;
    }
    ptx::acquire_flags();
  }

  TILEWISE_INLINE void load_columns(const Work& work, tile::Cursor<C.column_stages>& stages) {
    for_each_column_tile(work, stages, [&](const tile::RowSpan& span, int tile) {
      if constexpr (C.key_major) {
        const QueryTiles& tiles = parameters_.tiles;
        tile::load_beside(shared_.query_arrays(stages.stage()),
                          tiles.arrays_of(tiles.first_of(problem_, work, span.head) + tile),
                          C.array_bytes(), stages.filled());
      }
      tile::load_rows<C.granule>(shared_.columns(stages.stage()), &parameters_.column_map,
                                 C.key_major ? problem_.q : problem_.k, span, problem_.head_dim,
                                 stages.filled());
      if constexpr (C.is_ordered) {
        value_stages_.wait_until_empty();
        load_column_value_tile(span);
        value_stages_.advance();
      }
    });
  }

  TILEWISE_INLINE void load_column_values() {
    for_each_announced(shared_.books().work, [&](const Work& work) {
      for_each_column_tile(work, value_stages_,
                           [&](const tile::RowSpan& span, int) { load_column_value_tile(span); });
    });
  }

  TILEWISE_INLINE void load_column_value_tile(const tile::RowSpan& span) {
    tile::load_rows<C.granule>(shared_.column_values(value_stages_.stage()),
                               &parameters_.column_value_map,
                               C.key_major ? parameters_.problem.d_out : problem_.v, span,
                               problem_.value_dim, value_stages_.filled());
  }

  // Setting a flag takes half a step, which the writer cannot spare.
  TILEWISE_INLINE void publish_progress() {
    for (tile::Cursor<2> reports(shared_.books().reports);; reports.release()) {
      reports.wait_until_filled();
      const Progress progress = shared_.books().progress[reports.stage()];
      if (ptx::any_lane(progress.steps == 0)) {
        return;
      }
      ptx::set_flag(parameters_.relay.added + progress.item, progress.steps);
    }
  }

  // Keys meet the queries of every head in their group.
  template <class Cursor, class Load>
  TILEWISE_INLINE void for_each_column_tile(const Work& work, Cursor& stages, const Load& load) {
    const core::Sequence& sequence = work.sequence;
    const int first_head = C.key_major ? work.head : parameters_.schedule.kv_head_of(work);
    for_each_step<C>(parameters_, work, [&](int member, int step) {
      const int tile = Visit<C.listed>(parameters_.lists, step).tile();
      const int first = tile * C.tile_columns;
      const tile::RowSpan span = {
          work.batch, first_head + member,
          (C.key_major ? sequence.q_start : sequence.k_start) + first,
          min((C.key_major ? sequence.queries : sequence.keys) - first, C.tile_columns)};
      stages.wait_until_empty();
      load(span, tile);
      stages.advance();
    });
  }

  TILEWISE_INLINE void load_rows() {
    const core::Strided& rows = C.key_major ? problem_.k : problem_.q;
    const core::Strided& values = C.key_major ? problem_.v : parameters_.problem.d_out;
    tile::Cursor<C.row_stages> row_stages(shared_.books().rows);
    tile::Cursor<C.row_value_stages> value_stages(shared_.books().row_values);
    bool is_first = true;
    for_each_announced(shared_.books().work, [&](const Work& work) {
      if (C.granule == tile::kByTma && !is_first) {
        // A buffer may be free only just before it is needed, so bring its rows near early.
#pragma unroll 1
        for (int group = 0; group < C.row_value_tiles(); ++group) {
          tile::prefetch_with_tma(*shared_.rows(0), &parameters_.row_map, rows,
                                  row_span(work, group));
          if constexpr (C.differentiates) {
            tile::prefetch_with_tma(*shared_.row_values(0), &parameters_.row_value_map, values,
                                    row_span(work, group));
          }
        }
      }
      is_first = false;
      load_row_tiles<C.row_tiles()>(work, row_stages, shared_.rows(row_stages.stage()),
                                    parameters_.row_map, rows, problem_.head_dim);
      if constexpr (C.differentiates) {
        load_row_tiles<C.row_value_tiles()>(work, value_stages,
                                            shared_.row_values(value_stages.stage()),
                                            parameters_.row_value_map, values, problem_.value_dim);
      }
    });
  }

  template <int kTiles, class Cursor, class Tile>
  TILEWISE_INLINE void load_row_tiles(const Work& work, Cursor& stages, Tile* tiles,
                                      const TensorMap& map, const core::Strided& tensor,
                                      int columns) {
    stages.wait_until_empty();
#pragma unroll 1
    for (int group = 0; group < kTiles; ++group) {
      tile::load_rows<C.granule>(tiles[group], &map, tensor, row_span(work, group), columns,
                                 stages.filled());
    }
    stages.advance();
  }

  [[nodiscard]] TILEWISE_INLINE tile::RowSpan row_span(const Work& work, int group) const {
    const core::Sequence& sequence = work.sequence;
    const int rows = C.key_major ? sequence.keys : sequence.queries;
    group ^= C.has_twins() ? ptx::twin_rank() : 0;
    const int first = min(work.first_row + group * tile::kWarpgroupRows, rows);
    return {work.batch, C.key_major ? parameters_.schedule.kv_head_of(work) : work.head,
            (C.key_major ? sequence.k_start : sequence.q_start) + first,
            min(rows - first, tile::kWarpgroupRows)};
  }

  const BackwardParameters& parameters_;
  const core::AttentionProblem& problem_;
  Shared shared_;
  tile::Cursor<C.column_value_stages> value_stages_;
};

}  // namespace tilewise::kernels::sm90
