#include "api/run_checks.hpp"

#include <cstdint>
#include <vector>

#include "cuda/backend.hpp"
#include "problem/argument.hpp"
#include "problem/lengths.hpp"

namespace tilewise {
namespace {

constexpr std::size_t kWorkspaceAlignment = 16;

void check_workspace(const Execution& execution, std::size_t needed) {
  const std::size_t given = execution.workspace == nullptr ? 0 : execution.workspace_bytes;
  if (given < needed) {
    problem::fail("the workspace has ", given, " bytes; this plan needs ", needed);
  }
  if (needed > 0 &&
      reinterpret_cast<std::uintptr_t>(execution.workspace) % kWorkspaceAlignment != 0) {
    problem::fail("the workspace has address ", execution.workspace, "; expected a multiple of ",
                  kWorkspaceAlignment);
  }
}

void check_lengths_on_gpu(core::Batch batch, int device, void* stream) {
  std::vector<std::vector<core::i64>> copies;
  for (core::IndexArray* array : {&batch.q_offsets, &batch.k_offsets, &batch.key_lengths}) {
    if (array->data != nullptr) {
      const int count = batch.sequences + (array == &batch.key_lengths ? 0 : 1);
      copies.push_back(cuda::read_back(*array, count, device, stream));
      *array = {.data = copies.back().data(), .stride = 1, .wide = true};
    }
  }
  problem::check_lengths(batch);
}

}  // namespace

void check_run(const core::Batch& batch, Device device, const Execution& execution,
               std::size_t workspace_bytes, bool checks_gpu_lengths) {
  check_workspace(execution, workspace_bytes);
  if (device.kind == DeviceKind::Cpu) {
    problem::check_lengths(batch);
  } else if (checks_gpu_lengths) {
    check_lengths_on_gpu(batch, device.index, execution.stream);
  }
}

}  // namespace tilewise
