// Normalises a warpgroup's finished rows and writes them out.
#pragma once

#include "cuda/kernels/sm90/forward_shared.cuh"
#include "cuda/tile/store.cuh"
#include "cuda/tile/variant.cuh"

namespace tilewise::kernels::sm90 {

template <ForwardConfig C, class Variant>
TILEWISE_INLINE void write_rows(const ForwardParameters& parameters, const tile::ThreadRows& rows,
                                int split, const tile::RowStatistics (&statistics)[2],
                                tile::Accumulator<C.value_dim>& output, core::u8* scratch) {
  const core::AttentionProblem& problem = parameters.problem;
  const bool is_blind[2] = {statistics[0].sum == 0, statistics[1].sum == 0};
  if (__builtin_expect(ptx::any_lane(is_blind[0] || is_blind[1]), false)) {
    // Weights of 0 do not cancel a NaN in a value that only other rows see.
    output.for_each([&](float& value, int half, int) { value = is_blind[half] ? 0 : value; });
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int head = rows.head[half];
    const int row = rows.sequence.q_start + rows.query[half];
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
      const float weight = complete.weight(statistics[half].max);
#pragma unroll
      for (int element = 0; element < output.kPerRow; ++element) {
        output.at(half, element) *= weight;
      }
      core::u16* destination = problem.out.at<core::u16>(rows.batch, head, row);
      if constexpr (C.output == OutputPath::Vectors) {
        tile::store_row_in_vectors<C.type, C.scratch_bytes()>(output, half, destination, columns,
                                                              scratch);
      } else {
        tile::store_row_in_elements<C.type>(output, half, destination, columns,
                                            problem.out.column_stride);
      }
      if (writes_statistics && problem.lse.data != nullptr) {
        *problem.lse.at<float>(rows.batch, head, row) = complete.lse();
      }
    }
  }
}

}  // namespace tilewise::kernels::sm90
