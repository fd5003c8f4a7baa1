// Joins the parts into which shares and shared prefixes cut the rows of a paged call.
#pragma once

#include "cuda/kernels/statistics.cuh"
#include "cuda/tile/softmax.cuh"

namespace tilewise::kernels {

// Four columns of one row, summed over its parts. A warp takes 4 * part_lanes columns, of
// 32 / part_lanes parts at a time.
class JoinedColumns {
 public:
  tile::RowStatistics statistics;
  float sums[4] = {};

  TILEWISE_INLINE JoinedColumns(const JoinParameters& parameters, int head, int column)
      : part_lanes_(parameters.schedule.part_lanes),
        first_part_(ptx::lane() / part_lanes_),
        parts_at_a_time_(ptx::kWarpThreads / part_lanes_),
        pairs_per_slot_(parameters.problem.heads),
        fours_per_slot_(pairs_per_slot_ * (parameters.partials.width / 4)),
        pairs_(reinterpret_cast<const float2*>(parameters.partials.statistics) + head),
        fours_(reinterpret_cast<const float4*>(parameters.partials.outputs) +
               (core::i64{head} * parameters.partials.width +
                min(column, parameters.partials.width - 4)) / 4) {}

  TILEWISE_INLINE void add(const PartSlots& parts, int query) {
    constexpr int kInFlight = 9;
#pragma unroll 1
    for (int first = first_part_; first < parts.count; first += kInFlight * parts_at_a_time_) {
      float2 pairs[kInFlight];
      float4 fours[kInFlight];
      float max = statistics.max;
#pragma unroll
      for (int turn = 0; turn < kInFlight; ++turn) {
        const int part = first + turn * parts_at_a_time_;
        const core::u32 slot = parts.of(part) + query;
        pairs[turn] = part < parts.count ? pairs_[core::u64{slot} * pairs_per_slot_]
                                         : float2{tile::RowStatistics::kLowest, 0};
        fours[turn] = part < parts.count ? fours_[core::u64{slot} * fours_per_slot_] : float4{};
      }
#pragma unroll
      for (const float2& pair : pairs) {
        max = fmaxf(max, pair.x);
      }
      raise_max(max);
#pragma unroll
      for (int turn = 0; turn < kInFlight; ++turn) {
        const float weight = weight_of(pairs[turn].x);
        statistics.sum = fmaf(pairs[turn].y, weight, statistics.sum);
        sums[0] = fmaf(fours[turn].x, weight, sums[0]);
        sums[1] = fmaf(fours[turn].y, weight, sums[1]);
        sums[2] = fmaf(fours[turn].z, weight, sums[2]);
        sums[3] = fmaf(fours[turn].w, weight, sums[3]);
      }
    }
  }

  TILEWISE_INLINE void join_lanes() {
    float max = statistics.max;
#pragma unroll 1
    for (int distance = part_lanes_; distance < ptx::kWarpThreads; distance *= 2) {
      max = fmaxf(max, ptx::from_lane_xor(max, distance));
    }
    raise_max(max);
#pragma unroll 1
    for (int distance = part_lanes_; distance < ptx::kWarpThreads; distance *= 2) {
      statistics.sum += ptx::from_lane_xor(statistics.sum, distance);
#pragma unroll
      for (float& sum : sums) {
        sum += ptx::from_lane_xor(sum, distance);
      }
    }
  }

 private:
  [[nodiscard]] TILEWISE_INLINE float weight_of(float max) const {
    return ptx::exp2_approx((max - statistics.max) * tile::kLog2E);
  }

  TILEWISE_INLINE void raise_max(float max) {
    const float previous = statistics.max;
    statistics.max = max;
    const float shrink = weight_of(previous);
    statistics.sum *= shrink;
#pragma unroll
    for (float& sum : sums) {
      sum *= shrink;
    }
  }

  int part_lanes_;
  int first_part_;
  int parts_at_a_time_;
  core::u32 pairs_per_slot_;
  core::u64 fours_per_slot_;
  const float2* pairs_;
  const float4* fours_;
};

// A table of prefixes that contradicts itself may leave a member's list unwritten.
TILEWISE_INLINE PartSlots checked_prefix_parts(const PartialRows& partials, int sequence) {
  const PartSlots parts = partials.prefix[sequence];
  const auto exists = [&](core::i64 slot) { return slot >= 0 && slot < partials.slots; };
  const bool is_sound = exists(parts.first) && exists(parts.second) && exists(parts.count) &&
                        exists(parts.second + core::i64{max(parts.count - 2, 0)} * parts.stride);
  return is_sound ? parts : PartSlots{};
}

template <core::Element kType, class Variant>
TILEWISE_INLINE void write_joined_columns(const core::AttentionProblem& problem, const RowPlace& at,
                                          int column, const JoinedColumns& joined) {
  tile::RowStatistics complete = joined.statistics;
  const float weight = Variant::complete(problem.features, at.batch, at.head, complete);
  auto* first = problem.out.at<core::u16>(at.batch, at.head, at.row, column);
#pragma unroll
  for (int offset = 0; offset < 4; ++offset) {
    ptx::store_global_if(column + offset < problem.value_dim,
                         first + offset * problem.out.column_stride,
                         tile::narrow<kType>(joined.sums[offset] * weight));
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
    const JoinedColumns nothing(parameters, task.head, column);
#pragma unroll 1
    for (int query = task.row / stretches; route != Route::Tiles && query < sequence.queries;
         query += schedule.queries_at_a_time) {
      const int row_tile = route == Route::Decode ? 0 : query / schedule.tile_queries;
      const PartSlots* list = &parameters.partials.of_tile(task.batch, row_tile);
      ptx::wait_for_previous_kernel();
      const PartSlots own = *list;
      const PartSlots prefix =
          has_prefix ? checked_prefix_parts(parameters.partials, task.batch) : PartSlots{};
      if (own.count == 0) {
        continue;
      }
      JoinedColumns joined = nothing;
      PartSlots parts = own;
#pragma unroll 1
      for (int lists = has_prefix ? 2 : 1; lists > 0; --lists, parts = prefix) {
        joined.add(parts, query - row_tile * schedule.tile_queries);
      }
      joined.join_lanes();
      if (ptx::lane() < schedule.part_lanes) {
        write_joined_columns<kType, Variant>(
            problem, {task.batch, task.head, sequence.q_start + query}, column, joined);
      }
    }
  };
  for_each_row(problem.batch.sequences, problem.heads, schedule.queries_at_a_time * stretches,
               join_stretch);
  // Whatever follows waits only for this kernel.
  ptx::wait_for_previous_kernel();
}

}  // namespace tilewise::kernels
