#include <algorithm>

#include "cuda/backend.hpp"
#include "cuda/kernels/parameters.hpp"
#include "cuda/launch/devices.hpp"
#include "cuda/launch/loaded_kernels.hpp"

namespace tilewise::cuda {
namespace {

void launch_on_rows(const Kernel& kernel, const Gpu& gpu, const core::MergeProblem& problem,
                    const void* parameters, void* stream) {
  const core::i64 rows = core::i64{problem.batches} * problem.heads * problem.rows;
  const ContextScope context(gpu);
  kernel.launch({blocks_for_rows(gpu, rows), kernels::kRowKernelThreads, stream}, parameters);
}

template <int kCapacity>
void launch_merge(const core::MergeProblem& problem, std::span<const core::Partial> parts,
                  const Gpu& gpu, void* stream) {
  const Kernel& kernel = loaded_kernel(gpu, merge_entry(problem.result.out.type, kCapacity));
  kernels::MergeParameters<kCapacity> parameters = {problem, static_cast<int>(parts.size()), {}};
  std::ranges::copy(parts, std::begin(parameters.parts));
  launch_on_rows(kernel, gpu, problem, &parameters, stream);
}

}  // namespace

void merge(const core::MergeProblem& problem, std::span<const core::Partial> parts, int device,
           const Execution& execution) {
  const Gpu& gpu = supported_gpu(device);
  if (parts.size() <= kFewMergedParts) {
    launch_merge<kFewMergedParts>(problem, parts, gpu, execution.stream);
  } else {
    launch_merge<core::kMaxMergedParts>(problem, parts, gpu, execution.stream);
  }
}

void merge_backward(const core::MergeBackwardProblem& problem, int device,
                    const Execution& execution) {
  const Gpu& gpu = supported_gpu(device);
  launch_on_rows(loaded_kernel(gpu, merge_backward_entry(problem.part.out.type)), gpu,
                 problem.forward, &problem, execution.stream);
}

}  // namespace tilewise::cuda
