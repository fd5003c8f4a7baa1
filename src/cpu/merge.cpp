#include <algorithm>

#include "cpu/backend.hpp"
#include "cpu/instruction_set.hpp"
#include "cpu/threads.hpp"

namespace tilewise::cpu {
namespace {

constexpr core::i64 kRowsPerItem = 64;

}  // namespace

void merge(const core::MergeProblem& problem, std::span<const core::Partial> parts,
           const Execution& execution) {
  using core::i64;
  const Kernels& kernels = select_kernels(problem.result.out.type);
  const auto part_count = static_cast<int>(parts.size());
  const i64 rows = i64{problem.batches} * problem.rows * problem.heads;
  const i64 items = core::ceil_div(rows, kRowsPerItem);
  const int threads =
      useful_threads(execution, static_cast<double>(rows) * part_count * problem.value_dim);
  share_items(execution, static_cast<int>(std::clamp<i64>(items, 1, threads)), items,
              [&](int /*worker*/, i64 item) {
                kernels.merge(problem, parts.data(), part_count, item * kRowsPerItem,
                              std::min(rows, (item + 1) * kRowsPerItem));
              });
}

}  // namespace tilewise::cpu
