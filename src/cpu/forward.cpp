#include <algorithm>

#include "cpu/aligned_buffer.hpp"
#include "cpu/backend.hpp"
#include "cpu/instruction_set.hpp"
#include "cpu/prepared_problem.hpp"
#include "cpu/schedule.hpp"
#include "cpu/threads.hpp"

namespace tilewise::cpu {
namespace {

using core::i64;

double multiply_adds(const core::AttentionProblem& problem, std::span<const Job> jobs) {
  double cost = 0;
  for (const Job& job : jobs) {
    cost += cost_of(job.rows, job.keys);
  }
  return cost * problem.kv_heads * (problem.head_dim + problem.value_dim);
}

}  // namespace

void forward(const core::AttentionProblem& given, const Execution& execution) {
  const PreparedProblem prepared(given, execution);
  const core::AttentionProblem& problem = prepared.get();
  const Kernels& kernels = select_kernels(problem.out.type);
  const std::vector<Job> jobs = list_jobs(problem);
  const int threads = useful_threads(execution, multiply_adds(problem, jobs));
  const Schedule schedule(problem, jobs, kernels.panel_rows, threads);
  const auto workers = static_cast<int>(std::clamp<i64>(schedule.block_count(), 1, threads));

  // Allocated here, as tasks must not throw.
  const std::size_t scratch_bytes = kernels.scratch_bytes(problem, schedule.tiling());
  const AlignedBuffer memory(scratch_bytes * workers +
                             schedule.record_count() * kernels.partial_record_bytes(problem));
  const ForwardCall call{problem, schedule.tiling(), schedule.parts(),
                         memory.data() + scratch_bytes * workers};

  share_items(execution, workers, schedule.block_count(), [&](int worker, i64 item) {
    kernels.attend(call, schedule.block(item), memory.data() + scratch_bytes * worker);
  });
  if (schedule.record_count() > 0) {
    share_items(execution, workers, schedule.block_count(), [&](int /*worker*/, i64 item) {
      // Each row is in just one block that has its last part.
      const Block block = schedule.block(item);
      if (block.part > 0 && block.part == call.parts[block.readers.sequence].count - 1) {
        kernels.join_parts(call, block);
      }
    });
  }
}

}  // namespace tilewise::cpu
