// Joins the parts into which shares and shared prefixes cut the rows of a paged call.
#pragma once

#include "cuda/kernels/statistics.cuh"

namespace tilewise::kernels {

// Four columns of one row, summed over some of its parts.
struct JoinedColumns {
  tile::RowStatistics statistics;
  float sums[4] = {};

  TILEWISE_INLINE void add(const JoinedColumns& other) {
    const float joint = fmaxf(statistics.max, other.statistics.max);
    const float own = tile::Math::exp(statistics.max - joint);
    const float others = tile::Math::exp(other.statistics.max - joint);
    statistics = {joint, fmaf(statistics.sum, own, other.statistics.sum * others)};
#pragma unroll
    for (int column = 0; column < 4; ++column) {
      sums[column] = fmaf(sums[column], own, other.sums[column] * others);
    }
  }
};

// A warp takes 4 * part_lanes columns, of 32 / part_lanes parts at a time.
TILEWISE_INLINE JoinedColumns join_columns(const JoinParameters& parameters, const PartSlots& own,
                                           const PartSlots& prefix, int query, int head,
                                           int column) {
  constexpr int kInFlight = 6;
  const JoinSchedule& schedule = parameters.schedule;
  const PartialRows& partials = parameters.partials;
  const int at_a_time = ptx::kWarpThreads / schedule.part_lanes;
  const int count = own.count + prefix.count;
  JoinedColumns joined;
#pragma unroll 1
  for (int first = ptx::lane() / schedule.part_lanes; first < count;
       first += kInFlight * at_a_time) {
    JoinedColumns loaded[kInFlight];
#pragma unroll
    for (int turn = 0; turn < kInFlight; ++turn) {
      const int part = first + turn * at_a_time;
      const core::u32 slot = part < own.count ? own.of(part) + query : prefix.of(part - own.count);
      // A table of prefixes that contradicts itself may leave a list of parts unwritten.
      if (part < count && slot < static_cast<core::u32>(partials.slots) &&
          column < partials.width) {
        const core::i64 row = core::i64{slot} * parameters.problem.heads + head;
        const float2 pair = reinterpret_cast<const float2*>(partials.statistics)[row];
        const float4 four =
            *reinterpret_cast<const float4*>(partials.outputs + row * partials.width + column);
        loaded[turn] = {{pair.x, pair.y}, {four.x, four.y, four.z, four.w}};
      }
    }
#pragma unroll
    for (const JoinedColumns& part : loaded) {
      joined.add(part);
    }
  }
#pragma unroll 1
  for (int distance = schedule.part_lanes; distance < ptx::kWarpThreads; distance *= 2) {
    joined.add(ptx::from_lane(joined, ptx::lane() ^ distance));
  }
  return joined;
}

template <core::Element kType, class Variant>
TILEWISE_INLINE void write_joined_columns(const core::AttentionProblem& problem, const RowPlace& at,
                                          int column, const JoinedColumns& joined) {
  tile::RowStatistics complete = joined.statistics;
  const float weight = Variant::complete(problem.features, at.batch, at.head, complete);
#pragma unroll
  for (int offset = 0; offset < 4; ++offset) {
    if (column + offset < problem.value_dim) {
      *problem.out.at<core::u16>(at.batch, at.head, at.row, column + offset) =
          tile::narrow<kType>(joined.sums[offset] * weight);
    }
  }
  if (column == 0) {
    write_statistics(problem, at, complete);
  }
}

template <core::Element kType, class Variant>
TILEWISE_INLINE void join_parts(const JoinParameters& parameters) {
  const core::AttentionProblem& problem = parameters.problem;
  const JoinSchedule& schedule = parameters.schedule;
  const int stretches = schedule.stretches(problem);
  ptx::allow_next_kernel();
  const auto join_stretch = [&](core::i64 /*index*/, const RowPlace& task) {
    const int column =
        (task.row % stretches * schedule.part_lanes + ptx::lane() % schedule.part_lanes) * 4;
    // The kernels before this one have already waited for whatever wrote the lengths.
    const core::Sequence sequence = problem.batch.sequence(task.batch);
    const Route route = parameters.routes.of(sequence);
    const bool has_prefix = parameters.routes.shared_keys(problem, task.batch, sequence) > 0;
    ptx::wait_for_previous_kernel();
    PartSlots prefix = has_prefix ? parameters.partials.prefix[task.batch] : PartSlots{};
    prefix.count = core::clamped(prefix.count, 0, parameters.partials.slots);
#pragma unroll 1
    for (int query = task.row / stretches; route != Route::Tiles && query < sequence.queries;
         query += schedule.queries_at_a_time) {
      const int row_tile = route == Route::Decode ? 0 : query / schedule.tile_queries;
      const PartSlots own = parameters.partials.of_tile(task.batch, row_tile);
      if (own.count > 0) {
        const JoinedColumns joined = join_columns(
            parameters, own, prefix, query - row_tile * schedule.tile_queries, task.head, column);
        if (ptx::lane() < schedule.part_lanes) {
          write_joined_columns<kType, Variant>(
              problem, {task.batch, task.head, sequence.q_start + query}, column, joined);
        }
      }
    }
  };
  for_each_row(problem.batch.sequences, problem.heads, schedule.queries_at_a_time * stretches,
               join_stretch);
}

}  // namespace tilewise::kernels
