// What the attention calls, paged or not, have in common.
#pragma once

#include <atomic>
#include <cstdint>

#include "array_library.hpp"

namespace tilewise::bindings {

inline std::atomic<std::uint64_t> completed_calls = 0;

// The arguments are not checked yet, so any ranks must get through.
inline TensorView out_shape(const TensorView& q, const TensorView& v) {
  TensorView shape = q;
  shape.dtype = q.dtype == DType::Float8E4M3 ? DType::BFloat16 : q.dtype;
  if (q.rank > 0 && v.rank > 0) {
    shape.shape[q.rank - 1] = v.shape[v.rank - 1];
  }
  return shape;
}

// `make_plan` and `run` are called without the GIL: planning may compile for seconds.
template <class MakePlan, class Run>
void plan_and_run(const ArrayLibrary& library, nb::handle q, Device device,
                  const MakePlan& make_plan, const Run& run) {
  Execution execution = library.execution(device);
  // PyTorch reuses freed memory only in stream order, so the kernel may outlive this reference.
  Output workspace;
  const nb::gil_scoped_release unlocked;
  const auto plan = make_plan();
  execution.workspace_bytes = plan.workspace_bytes();
  if (execution.workspace_bytes > 0) {
    const nb::gil_scoped_acquire locked;
    workspace = library.new_workspace(q, execution.workspace_bytes);
    execution.workspace = workspace.view.data;
  }
  run(plan, execution);
  completed_calls.fetch_add(1, std::memory_order_relaxed);
}

}  // namespace tilewise::bindings
