// Writes a warp's rows of one item of a forward kernel, wherever they are to go.
#pragma once

#include "cuda/kernels/forward_shape.hpp"
#include "cuda/kernels/forward_work.cuh"
#include "cuda/kernels/results.cuh"

namespace tilewise::kernels {

template <int kColumns>
TILEWISE_INLINE void write_split_row(const ForwardParameters& parameters, const RowPlace& at,
                                     bool exists, int split, tile::RowStatistics statistics,
                                     tile::Accumulator<kColumns>& output, int half,
                                     int first_column, const float* max) {
  if (max != nullptr) {
    const float factor = statistics.raise_to(*max);
#pragma unroll
    for (int element = 0; element < output.kPerRow; ++element) {
      output.at(half, element) *= factor;
    }
  }
  const core::AttentionProblem& problem = parameters.problem;
  const core::i64 index =
      SplitResults::row_index(problem, at.batch, at.head, at.row) * parameters.schedule.splits +
      split;
  float* row = parameters.splits.outputs + index * problem.value_dim + first_column;
  const int columns = exists ? problem.value_dim - first_column : 0;
  // A quad's pairs fill a sector, and memory is slow to take part of one.
  if (problem.value_dim % 2 == 0) {
    tile::store_row_in_pairs<core::Element::Float32>(output, half, row, columns);
  } else {
    tile::store_row_in_elements<core::Element::Float32>(output, half, row, columns, 1);
  }
  if (exists && first_column == 0 && ptx::lane() % 4 == 0) {
    reinterpret_cast<float2*>(parameters.splits.statistics)[index] = {statistics.max,
                                                                      statistics.sum};
  }
}

template <auto C, int kColumns>
TILEWISE_INLINE void write_guard_bits(const core::AttentionProblem& problem,
                                      const tile::ThreadRows& rows, int half,
                                      tile::Accumulator<kColumns>& output, int first_column) {
  if constexpr (core::size_of(C.type) == 2 && !C.paged) {
    if (problem.has_guard_bits) {
      guard_row(problem, place_of(rows, half))
          .store<C.type>(output, half, first_column, rows.exists[half] ? problem.value_dim : 0);
    }
  }
}

// For whole rows of one head, which `store()` takes once they are normalised.
template <auto C, class Variant, int kColumns, class Store>
TILEWISE_INLINE void write_rows_by(const Store& store, const core::AttentionProblem& problem,
                                   const tile::ThreadRows& rows,
                                   const tile::RowStatistics (&statistics)[2],
                                   const float (&maxima)[2], tile::Accumulator<kColumns>& output) {
  output.clear_rows({statistics[0].sum == 0, statistics[1].sum == 0});
  tile::RowStatistics completed[2] = {statistics[0], statistics[1]};
  output.scale_rows({Variant::complete(problem.features, rows.batch, rows.head[0], completed[0]),
                     Variant::complete(problem.features, rows.batch, rows.head[1], completed[1])});
  store();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (rows.exists[half] && ptx::lane() % 4 == 0) {
      write_statistics(problem, place_of(rows, half), completed[half], &maxima[half]);
    }
    write_guard_bits<C>(problem, rows, half, output, 0);
  }
}

// `maxima` are given if the statistics were taken against something less.
template <auto C, class Variant, int kColumns>
TILEWISE_INLINE void write_rows(const ForwardParameters& parameters, const Work& work,
                                const tile::ThreadRows& rows,
                                const tile::RowStatistics (&statistics)[2],
                                tile::Accumulator<kColumns>& output, core::u8* scratch,
                                int first_column = 0, const float* maxima = nullptr) {
  output.clear_rows({statistics[0].sum == 0, statistics[1].sum == 0});
  const int split = work.split;
  const int slot = C.takes_shares ? ptx::uniform(work.slot) : Part::kFinal;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float* max = maxima == nullptr ? nullptr : maxima + half;
    if constexpr (C.output == OutputPath::Splits) {
      write_split_row(parameters, place_of(rows, half), rows.exists[half], split, statistics[half],
                      output, half, first_column, max);
    } else if (slot == Part::kFinal) {
      write_whole_row<C.out_type, Variant, C.output == OutputPath::Vectors, C.scratch_bytes()>(
          parameters.problem, rows, half, statistics[half], output, scratch, first_column, max);
      write_guard_bits<C>(parameters.problem, rows, half, output, first_column);
    } else {
      write_partial_row(parameters.partials, parameters.problem.heads,
                        slot - work.first_row / parameters.schedule.pack, rows, half,
                        statistics[half], output, first_column);
    }
  }
}

}  // namespace tilewise::kernels
