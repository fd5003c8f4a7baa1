#pragma once

#include "core/append.hpp"

namespace tilewise::kernels {

// Everything about the append kernel that is fixed when it is compiled.
struct AppendConfig {
  core::Element type = core::Element::BFloat16;
  core::Element page_type = core::Element::BFloat16;
  core::Element cos_type = core::Element::Float32;
  core::Element sin_type = core::Element::Float32;
  int width = 1;  // of a chunk: 8 contiguous, aligned elements, or 1
  bool interleaved = false;

  // A thread takes two chunks of one head, so that it holds both halves of a rotated pair.
  [[nodiscard]] TILEWISE_INLINE int threads_per_head(const core::AppendProblem& problem) const {
    return core::ceil_div(core::greater(problem.head_dim, problem.value_dim), 2 * width);
  }

  [[nodiscard]] TILEWISE_INLINE core::i64 threads_per_row(
      const core::AppendProblem& problem) const {
    return (core::i64{2} * problem.kv_heads + problem.heads) * threads_per_head(problem);
  }

  [[nodiscard]] TILEWISE_INLINE static int rows_per_slab(const core::AppendProblem& problem) {
    return core::greater(problem.batch.q_rows, problem.query_rows);
  }
};

}  // namespace tilewise::kernels
