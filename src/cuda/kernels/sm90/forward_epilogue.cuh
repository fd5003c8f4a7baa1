// Normalises a warpgroup's finished rows and writes them out.
#pragma once

#include "cuda/kernels/statistics.cuh"
#include "cuda/kernels/sm90/forward_shared.cuh"
#include "cuda/tile/store.cuh"
#include "cuda/tile/variant.cuh"

namespace tilewise::kernels::sm90 {

template <ForwardConfig C, class Variant>
TILEWISE_INLINE void write_rows(const ForwardParameters& parameters, const tile::ThreadRows& rows,
                                int split, const tile::RowStatistics (&statistics)[2],
                                tile::Accumulator<C.value_dim>& output, core::u8* scratch) {
  const core::AttentionProblem& problem = parameters.problem;
  output.clear_rows({statistics[0].sum == 0, statistics[1].sum == 0});

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int head = rows.head[half];
    const int row = rows.sequence.q_start + rows.index[half];
    const int columns = rows.exists[half] ? problem.value_dim : 0;
    const bool writes_statistics = rows.exists[half] && ptx::lane() % 4 == 0;

    if constexpr (C.output == OutputPath::Splits) {
      const core::i64 index =
          SplitResults::row_index(problem, rows.batch, head, row) * parameters.schedule.splits + split;
      tile::store_row_in_elements<core::Element::Float32>(
          output, half, parameters.splits.outputs + index * problem.value_dim, columns, 1);
      if (writes_statistics) {
        reinterpret_cast<float2*>(parameters.splits.statistics)[index] = {statistics[half].max,
                                                                          statistics[half].sum};
      }
    } else {
      tile::RowStatistics complete = statistics[half];
      Variant::complete(problem.features, rows.batch, head, complete);
      const float weight = complete.weight(statistics[half].max) * Variant::gain(problem.features);
#pragma unroll
      for (int element = 0; element < output.kPerRow; ++element) {
        output.at(half, element) *= weight;
      }
      tile::store_row<C.type, C.output == OutputPath::Vectors, C.scratch_bytes()>(
          output, half, problem.out.at<core::u16>(rows.batch, head, row), columns,
          problem.out.column_stride, scratch);
      if (writes_statistics) {
        write_statistics(problem, {rows.batch, head, row}, complete);
      }
    }
  }
}

}  // namespace tilewise::kernels::sm90
