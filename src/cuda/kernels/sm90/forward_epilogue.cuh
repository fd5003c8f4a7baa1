// Normalises a warpgroup's finished rows and writes them out.
#pragma once

#include "cuda/kernels/sm90/forward_shared.cuh"
#include "cuda/kernels/statistics.cuh"
#include "cuda/tile/store.cuh"
#include "cuda/tile/variant.cuh"

namespace tilewise::kernels::sm90 {

template <int kColumns>
TILEWISE_INLINE void write_split_row(const ForwardParameters& parameters, const RowPlace& at,
                                     bool exists, int split, const tile::RowStatistics& statistics,
                                     tile::Accumulator<kColumns>& output, int half) {
  const core::AttentionProblem& problem = parameters.problem;
  const core::i64 index =
      SplitResults::row_index(problem, at.batch, at.head, at.row) * parameters.schedule.splits +
      split;
  tile::store_row_in_elements<core::Element::Float32>(
      output, half, parameters.splits.outputs + index * problem.value_dim,
      exists ? problem.value_dim : 0, 1);
  if (exists && ptx::lane() % 4 == 0) {
    reinterpret_cast<float2*>(parameters.splits.statistics)[index] = {statistics.max,
                                                                      statistics.sum};
  }
}

template <ForwardConfig C, class Variant>
TILEWISE_INLINE void write_whole_row(const core::AttentionProblem& problem, const RowPlace& at,
                                     bool exists, const tile::RowStatistics& statistics,
                                     tile::Accumulator<C.value_dim>& output, int half,
                                     core::u8* scratch) {
  tile::RowStatistics complete = statistics;
  Variant::complete(problem.features, at.batch, at.head, complete);
  const float weight = complete.weight(statistics.max) * Variant::gain(problem.features);
#pragma unroll
  for (int element = 0; element < output.kPerRow; ++element) {
    output.at(half, element) *= weight;
  }
  tile::store_row<C.type, C.output == OutputPath::Vectors, C.scratch_bytes()>(
      output, half, problem.out.at<core::u16>(at.batch, at.head, at.row),
      exists ? problem.value_dim : 0, problem.out.column_stride, scratch);
  if (exists && ptx::lane() % 4 == 0) {
    write_statistics(problem, at, complete);
  }
}

template <ForwardConfig C, class Variant>
TILEWISE_INLINE void write_rows(const ForwardParameters& parameters, const tile::ThreadRows& rows,
                                int split, const tile::RowStatistics (&statistics)[2],
                                tile::Accumulator<C.value_dim>& output, core::u8* scratch) {
  output.clear_rows({statistics[0].sum == 0, statistics[1].sum == 0});
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const RowPlace at = {rows.batch, rows.head[half], rows.sequence.q_start + rows.index[half]};
    if constexpr (C.output == OutputPath::Splits) {
      write_split_row(parameters, at, rows.exists[half], split, statistics[half], output, half);
    } else {
      write_whole_row<C, Variant>(parameters.problem, at, rows.exists[half], statistics[half],
                                  output, half, scratch);
    }
  }
}

}  // namespace tilewise::kernels::sm90
