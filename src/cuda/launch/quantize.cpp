#include "cuda/launch/quantize.hpp"

#include <cstdint>

#include "cuda/launch/planning.hpp"
#include "cuda/launch/row_map.hpp"

namespace tilewise::cuda {
namespace {

using core::i64;
using kernels::BlockScales;

constexpr std::size_t kLineBytes = 128;

}  // namespace

Quantization::Quantization(const core::AttentionProblem& problem)
    : config_{problem.q.type, core::round_up(problem.head_dim, 32),
              core::round_up(problem.value_dim, 32),
              has_whole_vectors(problem.q, problem.head_dim) &&
                  has_whole_vectors(problem.k, problem.head_dim) &&
                  has_whole_vectors(problem.v, problem.value_dim)},
      query_blocks_(count_items({}, problem, kernels::Side::Queries, BlockScales::kRows)),
      key_blocks_(count_items({.head_step = problem.group_size()}, problem, kernels::Side::Keys,
                              BlockScales::kRows)) {
  // Neighbouring blocks take neighbouring heads, which are usually neighbours in memory.
  query_blocks_.section_strips = problem.heads;
  key_blocks_.section_strips = problem.kv_heads;

  const auto after = [](std::size_t start, i64 bytes) {
    return start + core::round_up<std::size_t>(bytes, kLineBytes);
  };
  const core::Batch& batch = problem.batch;
  const i64 keys = i64{batch.slabs()} * problem.kv_heads * batch.k_rows;
  k_ = after(0, i64{batch.slabs()} * problem.heads * batch.q_rows * config_.head_dim);
  v_ = after(k_, keys * config_.head_dim);
  query_scales_ = after(v_, keys * config_.value_dim);
  key_scales_ = after(query_scales_, i64{query_blocks_.items()} * i64{sizeof(float)});
  end_ = after(key_scales_, 2 * i64{key_blocks_.items()} * i64{sizeof(float)}) + kLineBytes;
}

kernels::QuantizeParameters Quantization::parameters(const core::AttentionProblem& problem,
                                                     void* workspace) const {
  const std::uintptr_t start =
      core::round_up(reinterpret_cast<std::uintptr_t>(workspace), kLineBytes);
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  const auto at = [&](std::size_t offset) { return reinterpret_cast<void*>(start + offset); };
  const core::Batch& batch = problem.batch;
  const auto tensor = [&](std::size_t offset, int heads, i64 rows, int columns) {
    return core::Strided{.data = at(offset),
                         .batch_stride = batch.packed() ? 0 : heads * rows * columns,
                         .head_stride = rows * columns,
                         .row_stride = columns,
                         .column_stride = 1,
                         .type = core::Element::Float8E4M3};
  };
  return {problem,
          query_blocks_,
          key_blocks_,
          tensor(0, problem.heads, batch.q_rows, config_.head_dim),
          tensor(k_, problem.kv_heads, batch.k_rows, config_.head_dim),
          tensor(v_, problem.kv_heads, batch.k_rows, config_.value_dim),
          {static_cast<float*>(at(query_scales_)), static_cast<float*>(at(key_scales_)),
           static_cast<core::u32>(query_blocks_.tiles_per_strip),
           static_cast<core::u32>(key_blocks_.tiles_per_strip)}};
}

core::AttentionProblem quantized(const kernels::QuantizeParameters& parameters) {
  core::AttentionProblem problem = parameters.problem;
  problem.q = parameters.q;
  problem.k = parameters.k;
  problem.v = parameters.v;
  problem.head_dim = static_cast<int>(parameters.q.row_stride);  // rotation fills the padding
  problem.quantizes = false;
  return problem;
}

}  // namespace tilewise::cuda
