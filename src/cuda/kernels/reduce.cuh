// Turns FP32 shares in the workspace into the gradients of biases, slopes and sinks.
#pragma once

#include "cuda/kernels/backward_parameters.hpp"
#include "cuda/kernels/rows.cuh"
#include "cuda/tile/elements.cuh"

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

}  // namespace tilewise::kernels
