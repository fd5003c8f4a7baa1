#include "cuda/launch/group_sums.hpp"

#include "cuda/launch/loaded_kernels.hpp"

namespace tilewise::cuda {
namespace {

using core::i64;

core::Strided shares_at(std::byte* data, const core::AttentionProblem& problem, int parts,
                        int columns) {
  const i64 row = core::round_up(columns, 4);
  const i64 head = row * problem.batch.k_rows;
  return {.data = data,
          .batch_stride = problem.batch.packed() ? 0 : head * problem.kv_heads * parts,
          .head_stride = head,
          .row_stride = row,
          .column_stride = 1};
}

int wanted_columns(const core::Strided& gradient, int columns) {
  return gradient.data != nullptr ? columns : 0;
}

std::size_t bytes_of(const core::AttentionProblem& problem, int parts, int columns) {
  return shares_at(nullptr, problem, parts, columns).head_stride * problem.kv_heads * parts *
         problem.batch.slabs() * sizeof(float);
}

}  // namespace

GroupSums::GroupSums(const core::BackwardProblem& problem, int parts, const Gpu& gpu)
    : gpu_(&gpu),
      kernel_(&loaded_kernel(gpu, sum_groups_entry(problem.forward.q.type))),
      parts_(parts),
      dk_bytes_(
          bytes_of(problem.forward, parts, wanted_columns(problem.dk, problem.forward.head_dim))),
      dv_bytes_(bytes_of(problem.forward, parts,
                         wanted_columns(problem.dv, problem.forward.value_dim))) {}

core::BackwardProblem GroupSums::with_shares(core::BackwardProblem problem,
                                             std::byte* workspace) const {
  const core::AttentionProblem& forward = problem.forward;
  problem.dk = shares_at(workspace, forward, parts_, forward.head_dim);
  problem.dv = shares_at(workspace + dk_bytes_, forward, parts_, forward.value_dim);
  return problem;
}

void GroupSums::add_up(const core::BackwardProblem& problem, std::byte* workspace,
                       void* stream) const {
  const core::AttentionProblem& forward = problem.forward;
  const core::BackwardProblem shares = with_shares(problem, workspace);
  const kernels::GroupSumParameters parameters = {
      .batch = forward.batch,
      .kv_heads = forward.kv_heads,
      .parts = parts_,
      .gradients = {{shares.dk, problem.dk, wanted_columns(problem.dk, forward.head_dim)},
                    {shares.dv, problem.dv, wanted_columns(problem.dv, forward.value_dim)}}};
  const i64 rows = i64{forward.batch.slabs()} * forward.kv_heads * forward.batch.k_rows;
  kernel_->launch({.blocks = blocks_for_rows(*gpu_, rows),
                   .threads = kernels::kRowKernelThreads,
                   .stream = stream,
                   .overlaps_previous = true},
                  &parameters);
}

}  // namespace tilewise::cuda
