#include <algorithm>

#include "cuda/backend.hpp"
#include "cuda/kernels/parameters.hpp"
#include "cuda/launch/devices.hpp"
#include "cuda/launch/loaded_kernels.hpp"
#include "cuda/launch/row_map.hpp"

namespace tilewise::cuda {
namespace {

bool has_whole_chunks(const core::AppendProblem& problem) {
  const auto is_aligned = [](const core::Strided& tensor) {
    return tensor.data == nullptr || row_alignment(tensor) >= 8 * core::size_of(tensor.type);
  };
  return (problem.head_dim | problem.value_dim | problem.rotary.pairs) % 8 == 0 &&
         std::ranges::all_of(
             std::initializer_list<core::Strided>{problem.k, problem.v, problem.k_pages,
                                                  problem.v_pages, problem.q, problem.q_out},
             is_aligned);
}

}  // namespace

void append(const core::AppendProblem& problem, int device, const Execution& execution) {
  const Gpu& gpu = supported_gpu(device);
  const kernels::AppendConfig config = {.type = problem.k.type,
                                        .page_type = problem.k_pages.type,
                                        .cos_type = problem.rotary.cos.type,
                                        .sin_type = problem.rotary.sin.type,
                                        .width = has_whole_chunks(problem) ? 8 : 1,
                                        .interleaved = problem.rotary.interleaved};
  const core::i64 threads = config.threads_per_row(problem) *
                            kernels::AppendConfig::rows_per_slab(problem) * problem.batch.slabs();
  const Kernel& kernel = loaded_kernel(gpu, append_entry(config));
  const ContextScope context(gpu);
  kernel.launch({.blocks = blocks_for_rows(gpu, core::ceil_div<core::i64>(threads, 32)),
                 .threads = kernels::kRowKernelThreads,
                 .stream = execution.stream,
                 .overlaps_previous = true},
                &problem);
}

}  // namespace tilewise::cuda
