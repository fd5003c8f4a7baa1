// Normalises a warpgroup's finished rows and writes them out.
#pragma once

#include "cuda/kernels/results.cuh"
#include "cuda/kernels/sm90/forward_shared.cuh"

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
TILEWISE_INLINE void write_rows(const ForwardParameters& parameters, const Work& work,
                                const tile::ThreadRows& rows,
                                const tile::RowStatistics (&statistics)[2],
                                tile::Accumulator<C.value_dim>& output, core::u8* scratch) {
  output.clear_rows({statistics[0].sum == 0, statistics[1].sum == 0});
  const int split = work.split;
  const int slot = C.takes_shares ? ptx::uniform(work.slot) : Part::kFinal;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if constexpr (C.output == OutputPath::Splits) {
      write_split_row(parameters, place_of(rows, half), rows.exists[half], split, statistics[half],
                      output, half);
    } else if (slot == Part::kFinal) {
      write_whole_row<C.type, Variant, C.output == OutputPath::Vectors, C.scratch_bytes()>(
          parameters.problem, rows, half, statistics[half], output, scratch);
    } else {
      write_partial_row(parameters.partials, parameters.problem.heads,
                        slot - work.first_row / parameters.schedule.pack, rows, half,
                        statistics[half], output);
    }
  }
}

}  // namespace tilewise::kernels::sm90
