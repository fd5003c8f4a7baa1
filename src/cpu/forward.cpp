#include <algorithm>

#include "cpu/aligned_buffer.hpp"
#include "cpu/backend.hpp"
#include "cpu/instruction_set.hpp"
#include "cpu/schedule.hpp"
#include "cpu/threads.hpp"

namespace tilewise::cpu {
namespace {

using core::i64;

i64 output_rows(const core::AttentionProblem& problem) {
  return i64{problem.batch.slabs()} * problem.batch.q_rows * problem.heads;
}

// Loading a key costs about as much as multiplying it by this many queries.
constexpr int kRowsPerLoad = 16;

double most_multiply_adds(const core::AttentionProblem& problem) {
  const i64 loads = i64{problem.batch.sequences} * problem.kv_heads * kRowsPerLoad;
  return static_cast<double>(output_rows(problem) + loads) * problem.batch.k_rows *
         (problem.head_dim + problem.value_dim);
}

}  // namespace

void forward(const core::AttentionProblem& problem, const Execution& execution) {
  const Kernels& kernels = select_kernels(problem.out.type);
  const int threads = useful_threads(execution, most_multiply_adds(problem));
  const Schedule schedule(problem, kernels.panel_rows, threads);
  const int splits = schedule.tiling().splits;
  const i64 items = schedule.block_count() * splits;
  const auto workers = static_cast<int>(std::clamp<i64>(items, 1, threads));

  // Allocated here, as tasks must not throw.
  const std::size_t scratch_bytes = kernels.scratch_bytes(problem, schedule.tiling());
  const std::size_t records = splits == 1 ? 0 : output_rows(problem) * splits;
  const AlignedBuffer memory(scratch_bytes * workers +
                             records * kernels.partial_record_bytes(problem));
  const ForwardCall call{problem, schedule.tiling(), memory.data() + scratch_bytes * workers};

  share_items(execution, workers, items, [&](int worker, i64 item) {
    kernels.attend(call, schedule.block(item / splits, static_cast<int>(item % splits)),
                   memory.data() + scratch_bytes * worker);
  });
  if (splits > 1) {
    share_items(execution, workers, schedule.block_count(),
                [&](int /*worker*/, i64 item) { kernels.join_splits(call, schedule.block(item)); });
  }
}

}  // namespace tilewise::cpu
