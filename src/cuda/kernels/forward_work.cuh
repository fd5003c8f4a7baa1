// The work of one block of the forward kernel: its share of the keys of the short paged sequences,
// and then whole tiles of rows for as long as any are left.
#pragma once

#include "cuda/kernels/parameters.hpp"
#include "cuda/kernels/share_search.cuh"
#include "cuda/kernels/work.cuh"
#include "cuda/tile/elements.cuh"

namespace tilewise::kernels {

template <auto C, class Handler>
TILEWISE_INLINE void for_each_shared_part(const ForwardParameters& parameters,
                                          const Handler& handle) {
  const core::AttentionProblem& problem = parameters.problem;
  ShareSchedule schedule = parameters.shares;
  if (!C.takes_tiles && parameters.idle_teams != nullptr) {
    schedule.idle_teams = __ldcg(parameters.idle_teams);
  }
  const int pack = parameters.schedule.pack;
  const core::u32 workers = (schedule.teams - schedule.idle_teams) * problem.kv_heads;
#pragma unroll 1
  for (core::u32 worker = blockIdx.x; worker < workers; worker += gridDim.x) {
    const int head = static_cast<int>(worker % problem.kv_heads) * pack;
    for_each_part_of_team<C.tile_columns>(
        problem, parameters.routes, schedule, static_cast<int>(worker / problem.kv_heads),
        [&](const Job& job, const Part& part) {
          if (part.is_first && head == 0) {
            list_parts(problem, parameters.partials, job, part);
          }
          const int first = part.row_tile * schedule.tile_queries;
          Work work = {.sequence = job.sequence,
                       .walk = part.walk,
                       .batch = job.batch,
                       .head = head,
                       .first_row = first * pack,
                       .rows = min(first + schedule.tile_queries, job.sequence.queries) * pack,
                       .slot = part.slot,
                       .first_place = job.first_place};
          if (job.row_tiles > 1 && !job.is_prefix()) {
            work.walk = parameters.schedule
                            .walk<Side::Queries>(problem.band, work, C.tile_rows(), C.tile_columns)
                            .within(part.walk.tiles);
          }
          handle(work);
        });
  }
}

template <auto C, bool kIsPersistent, class Handler>
TILEWISE_INLINE void for_each_whole_tile(const ForwardParameters& parameters,
                                         const Handler& handle) {
  const auto take = [&](core::u32 rank) {
    Work work;
    if (!find_work<C.listed, Side::Queries>(parameters, parameters.problem, rank, 0, C.tile_rows(),
                                            C.tile_columns, work) ||
        (C.paged && work.place == work.batch &&
         parameters.routes.of(work.sequence) != Route::Tiles)) {
      return;
    }
    handle(work);
  };
  if constexpr (kIsPersistent) {
    for_each_claimed(parameters.schedule.items(), parameters.claimed_items, take);
  } else if (blockIdx.x < parameters.schedule.items()) {
    take(blockIdx.x);
  }
}

// Unless the grid is persistent, it has a block for each tile.
template <auto C, bool kIsPersistent, class Handler>
TILEWISE_INLINE void for_each_forward_work(const ForwardParameters& parameters,
                                           const Handler& handle) {
  const auto with_a_tile = [&](Work work) {
    if (work.walk.tiles.size() == 0) {
      // One tile of no keys spares the consumers a special case.
      work.sequence.keys = 0;
      work.walk = {{0, 1}, {}};
    }
    handle(work);
  };
  if constexpr (C.takes_shares) {
    for_each_shared_part<C>(parameters, with_a_tile);
  }
  if constexpr (C.takes_tiles) {
    for_each_whole_tile<C, kIsPersistent>(parameters, with_a_tile);
  }
}

template <auto C>
TILEWISE_INLINE core::Divisor pack_of(const ForwardParameters& parameters) {
  return C.packs_heads ? parameters.schedule.pack : core::Divisor(1);
}

// `row` counts from the start of the work's sequence.
template <auto C>
TILEWISE_INLINE const void* query_address(const ForwardParameters& parameters, const Work& work,
                                          core::u32 row) {
  using Value = const tile::Stored<C.type>;
  const core::AttentionProblem& problem = parameters.problem;
  const int head = work.head + static_cast<int>(row % pack_of<C>(parameters));
  const auto query = static_cast<int>(row / pack_of<C>(parameters));
  if (C.takes_shares && work.first_place >= 0) {
    const core::Batch& batch = problem.batch;
    const int member = problem.shared_prefixes.member(work.first_place + query, batch.sequences);
    const int start = batch.packed() ? batch.q_offsets.bounded(member, 0, batch.q_rows - 1) : 0;
    return problem.q.at<Value>(member, head, start);
  }
  return problem.q.at<Value>(work.batch, head, work.sequence.q_start + query);
}

// Puts each row on its own sequence's diagonal, which lies past the shared prefix.
TILEWISE_INLINE void align_with_members(const core::AttentionProblem& problem, int first_place,
                                        tile::ThreadRows& rows) {
  const core::Batch& batch = problem.batch;
  rows.sequence.queries = 0;
#pragma unroll
  for (int& index : rows.index) {
    const int member = problem.shared_prefixes.member(first_place + index, batch.sequences);
    index = batch.sequence(member).keys - 1 - rows.sequence.keys;
  }
}

}  // namespace tilewise::kernels
