// Joins partial results, one warp a row: the splits of one call, or the parts a user gives.
#pragma once

#include "cuda/kernels/statistics.cuh"

namespace tilewise::kernels {

using core::Element;
using core::i64;

struct DoubleMath {
  using Scalar = double;
  TILEWISE_INLINE static double exp(double x) { return ::exp(x); }
  TILEWISE_INLINE static double log(double x) { return ::log(x); }
};

struct FloatMath {
  using Scalar = float;
  TILEWISE_INLINE static float exp(float x) { return expf(x); }
  TILEWISE_INLINE static float log(float x) { return logf(x); }
};

template <class Math, class StatisticsOf>
TILEWISE_INLINE core::RowStatistics<Math> join_statistics(int parts,
                                                          const StatisticsOf& statistics_of) {
  core::RowStatistics<Math> joint;
  for (int part = ptx::lane(); part < parts; part += ptx::kWarpThreads) {
    joint.add(statistics_of(part));
  }
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) {
    joint.add({ptx::from_lane_xor(joint.max, distance), ptx::from_lane_xor(joint.sum, distance)});
  }
  return joint;
}

// Calls take(column, sum), also for some columns past the last, whose sums are 0.
template <class WeightOf, class StatisticsOf, class ValueOf, class Take>
TILEWISE_INLINE void join_values(const WeightOf& weight_of, int parts, int columns,
                                 const StatisticsOf& statistics_of, const ValueOf& value_of,
                                 const Take& take) {
  using Scalar = decltype(weight_of(0));
  constexpr int kPerLane = 8;
#pragma unroll 1
  for (int first = ptx::lane(); first - ptx::lane() < columns;
       first += kPerLane * ptx::kWarpThreads) {
    Scalar sums[kPerLane] = {};
#pragma unroll 4
    for (int part = 0; part < parts; ++part) {
      const auto statistics = statistics_of(part);
      const Scalar weight = weight_of(statistics.max);
#pragma unroll
      for (int slot = 0; slot < kPerLane; ++slot) {
        const int column = first + slot * ptx::kWarpThreads;
        const Scalar value = column < columns ? value_of(part, column) : 0;
        sums[slot] += statistics.sum == 0 ? 0 : weight * value;
      }
    }
#pragma unroll
    for (int slot = 0; slot < kPerLane; ++slot) {
      take(first + slot * ptx::kWarpThreads, sums[slot]);
    }
  }
}

template <Element kType, class Scalar>
TILEWISE_INLINE void write_column(const core::Strided& out, const RowPlace& at, int column,
                                  int columns, Scalar value) {
  if (column < columns) {
    *out.at<tile::Stored<kType>>(at.batch, at.head, at.row, column) = tile::narrow<kType>(value);
  }
}

template <Element kType, class Variant>
TILEWISE_INLINE void combine_splits(const CombineParameters& parameters) {
  const core::AttentionProblem& problem = parameters.problem;
  const int batches = problem.batch.slabs();
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  for_each_row(batches, problem.heads, problem.batch.q_rows, [&](i64 index, const RowPlace& place) {
    const i64 first = index * parameters.splits;
    const auto statistics_of = [&](int split) {
      const float2 pair =
          reinterpret_cast<const float2*>(parameters.results.statistics)[first + split];
      return tile::RowStatistics{pair.x, pair.y};
    };
    const auto value_of = [&](int split, int column) {
      return parameters.results.outputs[(first + split) * problem.value_dim + column];
    };
    tile::RowStatistics joint = join_statistics<tile::Math>(parameters.splits, statistics_of);
    const float joint_max = joint.max;
    const int sequence = Variant::kHasParts ? problem.batch.sequence_of(place.batch, place.row) : 0;
    const float factor = Variant::complete(problem.features, sequence, place.head, joint);
    const auto weight_of = [&](float max) { return tile::Math::exp(max - joint_max); };
    const int guarded =
        problem.has_guard_bits ? core::round_up(problem.value_dim, core::kGuardGroupColumns) : 0;
    // The factor comes last, so that it is rounded once and not for each part.
    join_values(weight_of, parameters.splits, problem.value_dim, statistics_of, value_of,
                [&](int column, float sum) {
                  write_column<kType>(problem.out, place, column, problem.value_dim, sum * factor);
                  if (core::size_of(kType) == 2 && column < guarded) {
                    guard_row(problem, place).store<kType>(column, sum * factor);
                  }
                });
    if (ptx::lane() == 0) {
      write_statistics(problem, place, joint);
    }
  });
}

template <Element kType, class Math, int kCapacity>
TILEWISE_INLINE void merge_parts(const MergeParameters<kCapacity>& parameters) {
  using Scalar = typename Math::Scalar;
  using Statistics = core::RowStatistics<Math>;
  const core::MergeProblem& problem = parameters.problem;
  for_each_row(problem.batches, problem.heads, problem.rows, [&](i64, const RowPlace& place) {
    const auto statistics_of = [&](int part) {
      const core::Strided& lses = parameters.parts[part].lse;
      const Scalar lse = *lses.at<const Scalar>(place.batch, place.head, place.row);
      return lse < Statistics::kLowest ? Statistics{} : Statistics{lse, 1};
    };
    const auto value_of = [&](int part, int column) {
      const core::Strided& out = parameters.parts[part].out;
      return tile::widen<kType>(
          *out.at<const tile::Stored<kType>>(place.batch, place.head, place.row, column));
    };
    const Statistics joint = join_statistics<Math>(parameters.count, statistics_of);
    const auto weight_of = [&](Scalar max) { return joint.weight(max); };
    join_values(weight_of, parameters.count, problem.value_dim, statistics_of, value_of,
                [&](int column, Scalar sum) {
                  write_column<kType>(problem.result.out, place, column, problem.value_dim, sum);
                });
    if (ptx::lane() == 0) {
      *problem.result.lse.at<Scalar>(place.batch, place.head, place.row) = joint.lse();
    }
  });
}

template <Element kType, class Math>
TILEWISE_INLINE void merge_backward(const core::MergeBackwardProblem& problem) {
  using Scalar = typename Math::Scalar;
  const core::MergeProblem& forward = problem.forward;
  for_each_row(forward.batches, forward.heads, forward.rows, [&](i64, const RowPlace& at) {
    const auto lse_of = [&](const core::Partial& partial) -> Scalar& {
      return *partial.lse.at<Scalar>(at.batch, at.head, at.row);
    };
    const auto out_of = [&](const core::Partial& partial, int column) -> tile::Stored<kType>& {
      return *partial.out.at<tile::Stored<kType>>(at.batch, at.head, at.row, column);
    };
    const bool is_blind = lse_of(problem.part) < core::RowStatistics<Math>::kLowest;
    const Scalar weight = Math::exp(lse_of(problem.part) - lse_of(forward.result));
    Scalar dot = 0;
    for (int column = ptx::lane(); column < forward.value_dim; column += ptx::kWarpThreads) {
      const Scalar gradient = tile::widen<kType>(out_of(problem.d_result, column));
      dot += gradient * (tile::widen<kType>(out_of(problem.part, column)) -
                         tile::widen<kType>(out_of(forward.result, column)));
      out_of(problem.d_part, column) = tile::narrow<kType>(is_blind ? 0 : weight * gradient);
    }
    dot = warp_sum(dot);
    if (ptx::lane() == 0) {
      lse_of(problem.d_part) = is_blind ? 0 : weight * (dot + lse_of(problem.d_result));
    }
  });
}

}  // namespace tilewise::kernels
