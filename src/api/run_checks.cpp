#include "api/run_checks.hpp"

#include <cstdint>
#include <utility>
#include <vector>

#include "cuda/backend.hpp"
#include "problem/argument.hpp"
#include "problem/indices.hpp"
#include "problem/overrides.hpp"
#include "problem/paged_attention.hpp"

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

// Points indices that are on a GPU at copies in host memory, which it owns.
class HostCopies {
 public:
  HostCopies(int device, void* stream) : device_(device), stream_(stream) {}

  void redirect(core::IndexArray& array, int count) {
    if (array.data != nullptr) {
      array = keep(cuda::read_back(array, count, device_, stream_));
    }
  }

  void redirect(core::IndexTable& table, int rows, int columns) {
    if (!table.given()) {
      return;
    }
    const core::i64 row_bytes = table.row_stride * (table.entries.wide ? 8 : 4);
    std::vector<core::i64> values;
    for (int row = 0; row < rows; ++row) {
      const char* first = static_cast<const char*>(table.entries.data) + row * row_bytes;
      const std::vector<core::i64> entries = cuda::read_back(
          {first, table.column_stride, table.entries.wide}, columns, device_, stream_);
      values.insert(values.end(), entries.begin(), entries.end());
    }
    table = {.entries = keep(std::move(values)), .row_stride = columns, .column_stride = 1};
  }

  void redirect(core::Batch& batch, core::Pages& pages) {
    redirect(batch.q_offsets, batch.sequences + 1);
    redirect(batch.k_offsets, batch.sequences + 1);
    redirect(batch.key_lengths, batch.sequences);
    redirect(batch.key_starts, batch.sequences);
    if (pages.enabled()) {
      redirect(pages.table, batch.sequences, core::ceil_div(batch.k_rows, pages.size));
    }
  }

 private:
  core::IndexArray keep(std::vector<core::i64> values) {
    return {.data = copies_.emplace_back(std::move(values)).data(), .stride = 1, .wide = true};
  }

  int device_;
  void* stream_;
  std::vector<std::vector<core::i64>> copies_;
};

}  // namespace

void check_run(const core::AttentionProblem& problem, Device device, const Execution& execution,
               std::size_t workspace_bytes, bool checks_gpu_indices) {
  check_workspace(execution, workspace_bytes);
  if (device.kind == DeviceKind::Cpu) {
    problem::check_indices(problem);
  } else if (checks_gpu_indices) {
    HostCopies copies(device.index, execution.stream);
    core::AttentionProblem on_host = problem;
    copies.redirect(on_host.batch, on_host.pages);
    problem::check_indices(on_host);
  }
}

void check_run(const core::AppendProblem& problem, Device device, const Execution& execution) {
  if (device.kind == DeviceKind::Cpu) {
    problem::check_indices(problem);
  } else if (problem::checking_mode()) {
    HostCopies copies(device.index, execution.stream);
    core::AppendProblem on_host = problem;
    copies.redirect(on_host.batch, on_host.pages);
    copies.redirect(on_host.slots, problem.batch.slabs(), problem.batch.q_rows);
    copies.redirect(on_host.positions, problem.batch.slabs(), problem.batch.q_rows);
    problem::check_indices(on_host);
  }
}

void check_ahead(const PagedAttentionTensors& tensors, const PagedAttentionOptions& options,
                 const Execution& execution) {
  problem::check(tensors, options);
  check_run(problem::lower(tensors, options), tensors.q.device, execution, 0,
            problem::checking_mode());
}

}  // namespace tilewise
