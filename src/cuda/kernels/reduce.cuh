// Turns FP32 shares in the workspace into gradients.
#pragma once

#include "cuda/kernels/backward_parameters.hpp"
#include "cuda/kernels/rows.cuh"
#include "cuda/tile/slices.cuh"
#include "cuda/tile/store.cuh"

namespace tilewise::kernels {

// Lanes spread over the rows, or over the heads when there is one row.
TILEWISE_INLINE double sum_over(const core::Strided& shares, core::Range batches, core::Range heads,
                                core::Range rows) {
  const bool one_row = rows.size() == 1;
  (one_row ? heads : rows).begin += ptx::lane();
  double sum = 0;
  for (int batch = batches.begin; batch < batches.end; ++batch) {
    for (int head = heads.begin; head < heads.end; head += one_row ? ptx::kWarpThreads : 1) {
#pragma unroll 8
      for (int row = rows.begin; row < rows.end; row += ptx::kWarpThreads) {
        sum += *shares.at<float>(batch, head, row);
      }
    }
  }
  return warp_sum(sum);
}

// A warp for each element of the target, adding in a fixed order.
TILEWISE_INLINE void sum_shares(const SumParameters& parameters) {
  const core::Batch& batch = parameters.batch;
  const core::Strided& target = parameters.target;
  const bool of_queries = parameters.side == Side::Queries;
  const core::IndexArray& offsets = of_queries ? batch.q_offsets : batch.k_offsets;
  const int all_rows = of_queries ? batch.q_rows : batch.k_rows;
  const auto extent = [](core::i64 stride, int size) { return stride == 0 ? 1 : size; };
  const auto summed = [](core::i64 stride, int index, int size) {
    return stride == 0 ? core::Range{0, size} : core::Range{index, index + 1};
  };
  const auto sum_element = [&](core::i64, const RowPlace& at) {
    const bool is_one_packed_sequence = batch.packed() && target.batch_stride != 0;
    const double sum = sum_over(
        parameters.shares,
        batch.packed() ? core::Range{0, 1} : summed(target.batch_stride, at.batch, batch.sequences),
        summed(target.head_stride, at.head, parameters.heads),
        is_one_packed_sequence ? core::Range{offsets.bounded(at.batch, 0, all_rows),
                                             offsets.bounded(at.batch + 1, 0, all_rows)}
                               : summed(target.row_stride, at.row, all_rows));
    if (ptx::lane() == 0) {
      tile::store_as_its_type(target, target.index(at.batch, at.head, at.row),
                              static_cast<float>(sum));
    }
  };
  for_each_row(extent(target.batch_stride, batch.sequences),
               extent(target.head_stride, parameters.heads), extent(target.row_stride, all_rows),
               sum_element);
}

TILEWISE_INLINE void round_values(const RoundParameters& parameters) {
  constexpr int kAtATime = 8;
  constexpr int kLanes = ptx::kWarpThreads;
  const core::Strided& values = parameters.values;
  const core::Strided& target = parameters.target;
  for_each_row(
      parameters.batches, parameters.heads, parameters.rows, [&](core::i64, const RowPlace& at) {
        for (int first = ptx::lane(); first < parameters.columns; first += kAtATime * kLanes) {
          // All loads are started before any is used.
          float loaded[kAtATime];
#pragma unroll
          for (int turn = 0; turn < kAtATime; ++turn) {
            const int column = first + turn * kLanes;
            loaded[turn] = values.data != nullptr && column < parameters.columns
                               ? __ldg(values.at<float>(at.batch, at.head, at.row, column))
                               : 0;
          }
#pragma unroll
          for (int turn = 0; turn < kAtATime; ++turn) {
            if (const int column = first + turn * kLanes; column < parameters.columns) {
              tile::store_as_its_type(target, target.index(at.batch, at.head, at.row, column),
                                      loaded[turn]);
            }
          }
        }
      });
}

// The same for values that lie in slices. A warp takes one at a time.
template <core::Element kType, bool kVectors>
TILEWISE_INLINE void round_slices(const RoundParameters& parameters) {
  __shared__ __align__(128) core::u8 scratch[kRowKernelThreads / ptx::kWarpThreads][512];
  const int across = core::ceil_div(parameters.columns, tile::kPanelColumns);
  const int down = core::ceil_div(parameters.rows, tile::kWarpRows);
  const core::Strided& target = parameters.target;
  for_each_row(
      core::i64{parameters.batches} * parameters.heads * down * across, [&](core::i64 index) {
        const core::i64 band = index / across;
        const core::i64 strip = band / down;
        const auto first_column = static_cast<int>(index - band * across) * tile::kPanelColumns;
        tile::Accumulator<tile::kPanelColumns> sums;
        tile::load_slice(sums,
                         parameters.values.at<float>(0, 0) + index * QueryTiles::kSliceFloats);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const int row = static_cast<int>(band - strip * down) * tile::kWarpRows +
                          tile::fragment_row(ptx::lane(), half);
          tile::store_row<kType, kVectors, sizeof(scratch[0])>(
              sums, half,
              target.at<tile::Stored<kType>>(strip / parameters.heads, strip % parameters.heads,
                                             row, first_column),
              row < parameters.rows ? parameters.columns - first_column : 0, target.column_stride,
              scratch[ptx::warp()]);
        }
      });
}

}  // namespace tilewise::kernels
