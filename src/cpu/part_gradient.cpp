#include "cpu/part_gradient.hpp"

#include <algorithm>
#include <new>

#include "cpu/threads.hpp"

namespace tilewise::cpu {
namespace {

using core::Element;
using core::i64;

constexpr i64 kElementsPerItem = 1 << 14;

int extent(i64 stride, int size) { return stride == 0 ? 1 : size; }

}  // namespace

// Large ones come from calloc as untouched pages, which the threads then fault in side by side.
PartGradient::Zeros::Zeros(const Extents& extents, Element type) : tensor{.type = type} {
  i64 count = 1;
  const auto next_stride = [&](int size) {
    const i64 stride = size == 1 ? 0 : count;
    count *= std::max(size, 1);
    return stride;
  };
  tensor.column_stride = next_stride(extents.columns);
  tensor.row_stride = next_stride(extents.rows);
  tensor.head_stride = next_stride(extents.heads);
  tensor.batch_stride = next_stride(extents.batches);
  memory.reset(std::calloc(count, core::size_of(type)));
  if (memory == nullptr) {
    throw std::bad_alloc();
  }
  tensor.data = memory.get();
}

PartGradient::PartGradient(const core::AttentionProblem& problem, const core::Strided& destination)
    : problem_(problem),
      destination_(destination),
      extents_{extent(destination.batch_stride, problem.batch.sequences),
               extent(destination.head_stride, problem.heads),
               extent(destination.row_stride, problem.batch.q_rows),
               extent(destination.column_stride, problem.batch.k_rows)},
      sums_(blank_sums()) {}

PartGradient::Zeros PartGradient::blank_sums() const {
  if (by_key()) {
    return {extents_, problem_.q.type == Element::Float64 ? Element::Float64 : Element::Float32};
  }
  const core::Batch& batch = problem_.batch;
  return {{batch.packed() ? 1 : batch.sequences, problem_.heads, batch.q_rows, 1},
          Element::Float64};
}

PartGradient::Zeros PartGradient::join_rows() const {
  Zeros totals(extents_, Element::Float64);
  for (int index = 0; index < problem_.batch.sequences; ++index) {
    const core::Sequence sequence = problem_.batch.sequence(index);
    for (int head = 0; head < problem_.heads; ++head) {
      for (int row = sequence.q_start; row < sequence.q_start + sequence.queries; ++row) {
        *totals.tensor.at<double>(index, head, row) += *sums().at<double>(index, head, row);
      }
    }
  }
  return totals;
}

void PartGradient::convert(const core::Strided& totals, const BackwardKernels& kernels,
                           const Execution& execution) const {
  const i64 rows = i64{extents_.batches} * extents_.heads * extents_.rows;
  const i64 rows_per_item = core::ceil_div<i64>(kElementsPerItem, extents_.columns);
  const int threads = useful_threads(execution, static_cast<double>(rows) * extents_.columns);
  share_items(execution, threads, core::ceil_div(rows, rows_per_item),
              [&](int /*worker*/, i64 item) {
                for (i64 flat = item * rows_per_item;
                     flat < std::min(rows, (item + 1) * rows_per_item); ++flat) {
                  const i64 row = flat % extents_.rows;
                  const i64 head = flat / extents_.rows % extents_.heads;
                  const i64 batch = flat / extents_.rows / extents_.heads;
                  kernels.convert_row(totals, totals.index(batch, head, row), destination_,
                                      destination_.index(batch, head, row), extents_.columns);
                }
              });
}

void PartGradient::write(const BackwardKernels& kernels, const Execution& execution) const {
  if (by_key()) {
    convert(sums(), kernels, execution);
  } else {
    convert(join_rows().tensor, kernels, execution);
  }
}

}  // namespace tilewise::cpu
