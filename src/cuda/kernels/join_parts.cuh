// Joins the parts into which shares and shared prefixes cut the rows of a paged call.
#pragma once

#include "cuda/kernels/statistics.cuh"
#include "cuda/tile/softmax.cuh"
#include "cuda/tile/store.cuh"

namespace tilewise::kernels {

// Four columns of one row, summed over its parts. Lanes that hold the same columns take the parts
// in turn.
class JoinedColumns {
 public:
  tile::RowStatistics statistics;
  float sums[4] = {};

  TILEWISE_INLINE JoinedColumns(const JoinParameters& parameters, int head, int column)
      : partials_(parameters.partials),
        lane_bits_(parameters.schedule.lane_bits),
        heads_(parameters.problem.heads),
        head_(head),
        column_(min(column, partials_.width - 4)) {}

  // A short call takes as long as its chain of instructions, so few parts get a short one.
  TILEWISE_INLINE void add(const PartSlots& parts, int query) {
    const int at_a_time = ptx::kWarpThreads >> lane_bits_;
    int first = ptx::lane() >> lane_bits_;
#pragma unroll 1
    for (; first + 3 * at_a_time < parts.count; first += 9 * at_a_time) {
      add_some<9>(parts, query, first, at_a_time);
    }
    if (first < parts.count) {
      add_some<3>(parts, query, first, at_a_time);
    }
  }

  TILEWISE_INLINE void join_lanes() {
    float max = statistics.max;
#pragma unroll 1
    for (int distance = 1 << lane_bits_; distance < ptx::kWarpThreads; distance *= 2) {
      max = fmaxf(max, ptx::from_lane_xor(max, distance));
    }
    raise_max(max);
#pragma unroll 1
    for (int distance = 1 << lane_bits_; distance < ptx::kWarpThreads; distance *= 2) {
      statistics.sum += ptx::from_lane_xor(statistics.sum, distance);
#pragma unroll
      for (float& sum : sums) {
        sum += ptx::from_lane_xor(sum, distance);
      }
    }
  }

 private:
  template <int kCount>
  TILEWISE_INLINE void add_some(const PartSlots& parts, int query, int first, int step) {
    const float* columns = partials_.outputs + column_;
    const core::u32 width = partials_.width;
    float2 pairs[kCount];
    float4 fours[kCount];
#pragma unroll
    for (int turn = 0; turn < kCount; ++turn) {
      // Turns past the end load the last part again, and give it no weight.
      const int part = min(first + turn * step, parts.count - 1);
      const core::u32 row = (parts.of(part) + query) * heads_ + head_;
      pairs[turn] = reinterpret_cast<const float2*>(partials_.statistics)[row];
      fours[turn] = *reinterpret_cast<const float4*>(columns + core::u64{row} * width);
    }
    float max = statistics.max;
#pragma unroll
    for (const float2& pair : pairs) {
      max = fmaxf(max, pair.x);
    }
    raise_max(max);
#pragma unroll
    for (int turn = 0; turn < kCount; ++turn) {
      const float weight = first + turn * step < parts.count ? weight_of(pairs[turn].x) : 0;
      statistics.sum = fmaf(pairs[turn].y, weight, statistics.sum);
      sums[0] = fmaf(fours[turn].x, weight, sums[0]);
      sums[1] = fmaf(fours[turn].y, weight, sums[1]);
      sums[2] = fmaf(fours[turn].z, weight, sums[2]);
      sums[3] = fmaf(fours[turn].w, weight, sums[3]);
    }
  }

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

  const PartialRows& partials_;
  int lane_bits_;
  int heads_;
  int head_;
  int column_;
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
  const float(&sums)[4] = joined.sums;
  tile::store_four<kType>(problem.out.at<tile::Stored<kType>>(at.batch, at.head, at.row, column),
                          {sums[0] * weight, sums[1] * weight, sums[2] * weight, sums[3] * weight},
                          problem.value_dim - column, problem.out.column_stride);
  if (column == 0) {
    write_statistics(problem, at, complete);
  }
}

// `query` counts within its tile of rows. `at.head` is the first of this warp's heads.
template <core::Element kType, class Variant>
TILEWISE_INLINE void join_heads(const JoinParameters& parameters, const PartSlots& own,
                                const PartSlots& prefix, int query, RowPlace at, int column) {
  const JoinSchedule& schedule = parameters.schedule;
#pragma unroll 1
  for (; at.head < parameters.problem.heads; at.head += schedule.heads_at_a_time) {
    JoinedColumns joined(parameters, at.head, column);
    PartSlots parts = own;
#pragma unroll 1
    for (int lists = prefix.count > 0 ? 2 : 1; lists > 0; --lists, parts = prefix) {
      joined.add(parts, query);
    }
    joined.join_lanes();
    if (ptx::lane() >> schedule.lane_bits == 0) {
      write_joined_columns<kType, Variant>(parameters.problem, at, column, joined);
    }
  }
}

template <core::Element kType, class Variant>
TILEWISE_INLINE void join_parts(const JoinParameters& parameters) {
  using core::u32;
  const core::AttentionProblem& problem = parameters.problem;
  const JoinSchedule& schedule = parameters.schedule;
  ptx::allow_next_kernel();
  const u32 task = blockIdx.x * (kRowKernelThreads / ptx::kWarpThreads) + ptx::warp();
  const u32 row = task / schedule.stretches;
  const u32 query_lane = row / schedule.heads_at_a_time;
  auto index = static_cast<int>(query_lane / schedule.queries_at_a_time);
  if (index >= schedule.candidates) {
    return;
  }
  const auto head = static_cast<int>(row % schedule.heads_at_a_time);
  const int column = 4 * ((static_cast<int>(task % schedule.stretches) << schedule.lane_bits) +
                          ptx::lane() % (1 << schedule.lane_bits));

  if (parameters.partials.cut_sequences != nullptr) {
    ptx::wait_for_previous_kernel();
    index = parameters.partials.cut_sequences[index];
    if (index < 0) {
      return;
    }
  }
  // The kernels before this one have already waited for whatever wrote the lengths.
  __builtin_assume(problem.batch.k_offsets.data == nullptr);
  const core::Sequence sequence = problem.batch.sequence(index);
  const Route route = parameters.routes.of(sequence);
  const bool has_prefix = parameters.routes.shared_keys(problem, index, sequence) > 0;
  ptx::wait_for_previous_kernel();
#pragma unroll 1
  for (auto query = static_cast<int>(query_lane % schedule.queries_at_a_time);
       route != Route::Tiles && query < sequence.queries; query += schedule.queries_at_a_time) {
    const int row_tile = route == Route::Decode ? 0 : query / schedule.tile_queries;
    const PartSlots own = parameters.partials.of_tile(index, row_tile);
    const PartSlots prefix =
        has_prefix ? checked_prefix_parts(parameters.partials, index) : PartSlots{};
    if (own.count > 0) {
      join_heads<kType, Variant>(parameters, own, prefix, query - row_tile * schedule.tile_queries,
                                 {index, head, sequence.q_start + query}, column);
    }
  }
}

}  // namespace tilewise::kernels
