// The kernels before and after the backward passes. A block takes one tile of queries.
#pragma once

#include "cuda/kernels/backward_parameters.hpp"
#include "cuda/kernels/statistics.cuh"
#include "cuda/tile/slices.cuh"
#include "cuda/tile/softmax.cuh"
#include "cuda/tile/store.cuh"

namespace tilewise::kernels {

using core::Element;
using core::i64;

inline constexpr int kLanesPerQuery = 8;

// One element, or 16 aligned bytes of them; zeros if they do not exist.
template <Element kType, int kWidth>
TILEWISE_INLINE void load_columns(float (&values)[kWidth], const core::Strided& tensor,
                                  const RowPlace& at, int column, bool exists) {
  const auto* row = tensor.at<tile::Stored<kType>>(at.batch, at.head, at.row);
  if constexpr (kWidth == 1) {
    values[0] = exists ? tile::widen<kType>(row[column * tensor.column_stride]) : 0;
  } else {
    const uint4 four = exists ? __ldg(reinterpret_cast<const uint4*>(row + column)) : uint4{};
    const core::u32 words[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
    for (int index = 0; index < kWidth; ++index) {
      if constexpr (kType == Element::Float32) {
        values[index] = __uint_as_float(words[index]);
      } else {
        values[index] = tile::widen_half_of<kType>(words[index / 2], index % 2);
      }
    }
  }
}

// This lane's share of sum(dO * O) over one row.
template <Element kType, bool kVectors, int kColumns, bool kGuarded>
TILEWISE_INLINE float partial_dot(const core::BackwardProblem& problem, const RowPlace& at,
                                  int columns) {
  constexpr int kWidth = kVectors ? 16 / core::size_of(kType) : 1;
  const core::Strided& out = problem.forward.out;
  const tile::GuardRow guards = guard_row(problem.forward, at);
  float sum = 0;
#pragma unroll 8
  for (int pass = 0; pass < kColumns; pass += kLanesPerQuery * kWidth) {
    const int column = pass + ptx::lane() % kLanesPerQuery * kWidth;
    const bool exists = column < columns;
    float outputs[kWidth];
    float gradients[kWidth];
    load_columns<kType>(outputs, out, at, column, exists);
    load_columns<kType>(gradients, problem.d_out, at, column, exists);
    const core::u64 bytes = kGuarded && exists ? guards.load<kWidth>(column) : 0;
#pragma unroll
    for (int index = 0; index < kWidth; ++index) {
      if constexpr (kGuarded) {
        outputs[index] = __uint_as_float(core::with_guard_bits(
            __float_as_uint(outputs[index]), static_cast<core::u32>(bytes >> 8 * index), kType));
      }
      sum = fmaf(outputs[index], gradients[index], sum);
    }
  }
  return sum;
}

// In full precision it is a factor, since a logarithm would be rounded too coarsely.
TILEWISE_INLINE float offset_of(const tile::RowStatistics& state, bool is_huge) {
  if constexpr (ptx::kFullPrecision) {
    return __fdiv_rn(1, state.sum);
  } else {
    return (is_huge ? 0 : state.max * tile::kLog2E) + log2f(state.sum);
  }
}

// Fills in one query's place in the arrays; `dot` is sum(dO * O).
TILEWISE_INLINE void describe_query(const QueryTileParameters& parameters, const Work& work,
                                    int query, float dot, float* arrays) {
  const core::AttentionProblem& problem = parameters.problem.forward;
  float values[kQueryArrays] = {-ptx::negative_infinity(), 0, 0};
  if (query < work.rows) {
    const int row = work.sequence.q_start + query;
    const tile::RowStatistics state = {*problem.state.at<float>(work.batch, work.head, row, 0),
                                       *problem.state.at<float>(work.batch, work.head, row, 1)};
    const core::Strided& d_lse = parameters.problem.d_lse;
    if (state.sum != 0) {
      const bool is_huge = tile::is_huge(state.max);
      const bool one_hot = is_huge && state.sum == 1;
      values[kOffset] = one_hot ? kOneHotOffset : offset_of(state, is_huge);
      values[kExact] = is_huge || ptx::kFullPrecision ? state.max : 0;
      values[kDelta] = (one_hot ? 0 : dot) -
                       (d_lse.data == nullptr ? 0 : *d_lse.at<float>(work.batch, work.head, row));
    }
    if (parameters.sink_shares.data != nullptr) {
      const float logit =
          problem.features.get<core::Sinks>().extra_logit<tile::Math>(work.batch, work.head);
      *parameters.sink_shares.at<float>(work.batch, work.head, row) =
          -state.weight(logit) * values[kDelta];
    }
  }
#pragma unroll
  for (int array = 0; array < kQueryArrays; ++array) {
    arrays[array * parameters.tiles.rows] = values[array];
  }
}

template <Element kType, bool kVectors, int kMostRows, int kValueDim, bool kGuarded>
TILEWISE_INLINE void prepare_queries(const QueryTileParameters& parameters) {
  const core::AttentionProblem& problem = parameters.problem.forward;
  const QueryTiles& tiles = parameters.tiles;
  const int thread = static_cast<int>(threadIdx.x);
  ptx::allow_next_kernel();
  if (blockIdx.x == 0 && thread < kMostPasses) {
    parameters.counters[thread] = 0;
  }
  // From the last item to the first, so that what the passes need first is still in L2.
  Work work;
  if (!parameters.schedule.locate<Side::Queries>(problem, gridDim.x - 1 - blockIdx.x, tiles.rows,
                                                 work)) {
    return;
  }
  const i64 tile = tiles.first_of(problem, work, work.head) + work.first_row / tiles.rows;

  // All loads are started before any is used. Lane `pass` of each query's eight keeps its sum.
  constexpr int kQueriesPerPass = kQueryTileThreads / kLanesPerQuery;
  constexpr int kPasses = kMostRows / kQueriesPerPass;
  float sums[kPasses];
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const int place = pass * kQueriesPerPass + thread / kLanesPerQuery;
    const int row = work.sequence.q_start + work.first_row + place;
    const bool exists = place < tiles.rows && work.first_row + place < work.rows;
    sums[pass] = partial_dot<kType, kVectors, kValueDim, kGuarded>(
        parameters.problem, {work.batch, work.head, row}, exists ? problem.value_dim : 0);
  }
#pragma unroll 1
  for (int slice = thread / 32; slice < tiles.slices; slice += kQueryTileWarps) {
#pragma unroll
    for (int index = 0; index < QueryTiles::kSliceFloats / 4; index += ptx::kWarpThreads) {
      reinterpret_cast<float4*>(tiles.slice_of(tile, slice))[index + ptx::lane()] = {};
    }
  }
  float dot = 0;
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const float half = ptx::quad_sum(sums[pass]);
    const float whole = half + ptx::from_lane_xor(half, 4);
    dot = thread % kLanesPerQuery == pass ? whole : dot;
  }
  const int place = thread % kLanesPerQuery * kQueriesPerPass + thread / kLanesPerQuery;
  if (place < tiles.rows) {
    describe_query(parameters, work, work.first_row + place, dot, tiles.arrays_of(tile) + place);
  }
}

// Scales and rounds the sums that the key-major pass left.
template <Element kType, bool kVectors>
TILEWISE_INLINE void finish_dq(const QueryTileParameters& parameters) {
  __shared__ __align__(128) core::u8 scratch[kQueryTileWarps][512];
  const core::AttentionProblem& problem = parameters.problem.forward;
  const core::Strided& dq = parameters.problem.dq;
  const QueryTiles& tiles = parameters.tiles;
  Work work;
  const bool has_rows = parameters.schedule.locate<Side::Queries>(
      problem, gridDim.x - 1 - blockIdx.x, tiles.rows, work);
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  if (!has_rows) {
    return;
  }
  const i64 tile = tiles.first_of(problem, work, work.head) + work.first_row / tiles.rows;
  const int warp = ptx::warp();
#pragma unroll 1
  for (int slice = warp; slice < tiles.slices; slice += kQueryTileWarps) {
    const int first_column = slice * tile::kWarpRows / tiles.rows * tile::kPanelColumns;

    tile::Accumulator<tile::kPanelColumns> sums;
    tile::load_slice(sums, tiles.slice_of(tile, slice));
    const int first_place =
        slice * tile::kWarpRows % tiles.rows + tile::fragment_row(ptx::lane(), 0);
    const float* offsets = tiles.arrays_of(tile) + kOffset * tiles.rows + first_place;
    sums.scale_rows({problem.scale.narrow, problem.scale.narrow});
    sums.clear_rows({sees_nothing(offsets[0]), sees_nothing(offsets[8])});
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int query = work.first_row + first_place + 8 * half;
      tile::store_row<kType, kVectors, sizeof(scratch[0])>(
          sums, half,
          dq.at<tile::Stored<kType>>(work.batch, work.head, work.sequence.q_start + query,
                                     first_column),
          query < work.rows ? problem.head_dim - first_column : 0, dq.column_stride, scratch[warp]);
    }
  }
}

}  // namespace tilewise::kernels
