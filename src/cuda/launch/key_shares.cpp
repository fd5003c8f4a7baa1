#include "cuda/launch/key_shares.hpp"

namespace tilewise::cuda {
namespace {

using core::i64;

core::Strided shares_at(std::byte* data, const core::AttentionProblem& problem, int count,
                        int columns) {
  const i64 row = core::round_up(columns, 4);
  const i64 head = row * problem.batch.k_rows;
  return {.data = data,
          .batch_stride = problem.batch.packed() ? 0 : head * problem.kv_heads * count,
          .head_stride = head,
          .row_stride = row,
          .column_stride = 1};
}

int wanted_columns(const core::Strided& gradient, int columns) {
  return gradient.data != nullptr ? columns : 0;
}

std::size_t bytes_of(const core::AttentionProblem& problem, int count, int columns) {
  return shares_at(nullptr, problem, count, columns).head_stride * problem.kv_heads * count *
         problem.batch.slabs() * sizeof(float);
}

}  // namespace

KeyShares::KeyShares(const core::BackwardProblem& problem, int count)
    : count_(count),
      dk_bytes_(
          bytes_of(problem.forward, count, wanted_columns(problem.dk, problem.forward.head_dim))),
      dv_bytes_(bytes_of(problem.forward, count,
                         wanted_columns(problem.dv, problem.forward.value_dim))) {}

core::BackwardProblem KeyShares::with_shares(core::BackwardProblem problem,
                                             std::byte* workspace) const {
  const core::AttentionProblem& forward = problem.forward;
  problem.dk = shares_at(workspace, forward, count_, forward.head_dim);
  problem.dv = shares_at(workspace + dk_bytes_, forward, count_, forward.value_dim);
  return problem;
}

kernels::ShareSums KeyShares::sums(const core::BackwardProblem& problem, std::byte* workspace,
                                   int threads) const {
  using kernels::ShareSums;
  const core::AttentionProblem& forward = problem.forward;
  const i64 rows = i64{forward.batch.slabs()} * forward.kv_heads * forward.batch.k_rows;
  const auto gradient = [&](const core::Strided& shares, const core::Strided& target, int columns) {
    const int fours = core::ceil_div(wanted_columns(target, columns), 4);
    const i64 blocks = core::ceil_div<i64>(rows * fours, threads * ShareSums::kFoursPerThread);
    return ShareSums::Gradient{shares, target, columns, fours, static_cast<core::u32>(blocks)};
  };
  const core::BackwardProblem shares = with_shares(problem, workspace);
  return {count_,
          forward.batch.k_rows,
          forward.kv_heads,
          {gradient(shares.dk, problem.dk, forward.head_dim),
           gradient(shares.dv, problem.dv, forward.value_dim)}};
}

}  // namespace tilewise::cuda
