#include <algorithm>

#include "cpu/backend.hpp"
#include "cpu/instruction_set.hpp"
#include "cpu/threads.hpp"

namespace tilewise::cpu {
namespace {

using core::i64;

constexpr i64 kRowsPerItem = 64;

void share_rows(const core::MergeProblem& problem, int part_count, const Execution& execution,
                const std::function<void(i64 first_row, i64 end_row)>& process) {
  const i64 rows = i64{problem.batches} * problem.rows * problem.heads;
  const i64 items = core::ceil_div(rows, kRowsPerItem);
  const int threads =
      useful_threads(execution, static_cast<double>(rows) * part_count * problem.value_dim);
  share_items(execution, static_cast<int>(std::clamp<i64>(items, 1, threads)), items,
              [&](int /*worker*/, i64 item) {
                process(item * kRowsPerItem, std::min(rows, (item + 1) * kRowsPerItem));
              });
}

}  // namespace

void merge(const core::MergeProblem& problem, std::span<const core::Partial> parts,
           const Execution& execution) {
  const Kernels& kernels = select_kernels(problem.result.out.type);
  const auto part_count = static_cast<int>(parts.size());
  share_rows(problem, part_count, execution, [&](i64 first_row, i64 end_row) {
    kernels.merge(problem, parts.data(), part_count, first_row, end_row);
  });
}

void merge_backward(const core::MergeBackwardProblem& problem, const Execution& execution) {
  const BackwardKernels& kernels = *select_kernels(problem.part.out.type).backward;
  share_rows(problem.forward, 1, execution,
             [&](i64 first_row, i64 end_row) { kernels.merge(problem, first_row, end_row); });
}

}  // namespace tilewise::cpu
