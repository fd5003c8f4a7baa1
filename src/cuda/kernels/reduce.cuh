// Turns FP32 shares in the workspace into the gradients of biases, slopes and sinks.
#pragma once

#include "cuda/kernels/backward_parameters.hpp"
#include "cuda/kernels/rows.cuh"
#include "cuda/tile/elements.cuh"

namespace tilewise::kernels {

// A warp for each element of the target, adding in a fixed order.
TILEWISE_INLINE void sum_shares(const SumParameters& parameters) {
  const core::Batch& batch = parameters.batch;
  const core::Strided& target = parameters.target;
  const bool of_queries = parameters.side == Side::Queries;
  const int all_rows = of_queries ? batch.q_rows : batch.k_rows;
  const auto extent = [](core::i64 stride, int size) { return stride == 0 ? 1 : size; };
  const auto summed = [](core::i64 stride, int index, int size) {
    return stride == 0 ? core::Range{0, size} : core::Range{index, index + 1};
  };
  for_each_row(
      extent(target.batch_stride, batch.sequences), extent(target.head_stride, parameters.heads),
      extent(target.row_stride, all_rows), [&](core::i64, const RowPlace& place) {
        core::Range batches = summed(target.batch_stride, place.batch, batch.sequences);
        const core::Range heads = summed(target.head_stride, place.head, parameters.heads);
        core::Range rows = summed(target.row_stride, place.row, all_rows);
        if (batch.packed()) {
          batches = {0, 1};
          if (target.batch_stride != 0) {
            const core::IndexArray& offsets = of_queries ? batch.q_offsets : batch.k_offsets;
            rows = {offsets.bounded(place.batch, 0, all_rows),
                    offsets.bounded(place.batch + 1, 0, all_rows)};
          }
        }
        // Lanes spread over the rows, or over the heads when there is one row.
        const bool one_row = rows.size() == 1;
        double sum = 0;
        for (int index = batches.begin; index < batches.end; ++index) {
          for (int head = heads.begin + (one_row ? ptx::lane() : 0); head < heads.end;
               head += one_row ? 32 : 1) {
#pragma unroll 8
            for (int row = rows.begin + (one_row ? 0 : ptx::lane()); row < rows.end; row += 32) {
              sum += *parameters.shares.at<float>(index, head, row);
            }
          }
        }
        sum = warp_sum(sum);
        if (ptx::lane() == 0) {
          tile::store_as_its_type(target, target.index(place.batch, place.head, place.row),
                                  static_cast<float>(sum));
        }
      });
}

TILEWISE_INLINE void round_values(const RoundParameters& parameters) {
  const core::Strided& values = parameters.values;
  const core::Strided& target = parameters.target;
  for_each_row(
      parameters.batches, parameters.heads, parameters.rows, [&](core::i64, const RowPlace& at) {
#pragma unroll 4
        for (int column = ptx::lane(); column < parameters.columns; column += ptx::kWarpThreads) {
          const float value = values.data == nullptr
                                  ? 0
                                  : __ldg(values.at<float>(at.batch, at.head, at.row, column));
          tile::store_as_its_type(target, target.index(at.batch, at.head, at.row, column), value);
        }
      });
}

}  // namespace tilewise::kernels
