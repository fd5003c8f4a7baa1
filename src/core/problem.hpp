// Checked calls, as the back ends receive them.
#pragma once

#include "core/band.hpp"
#include "core/block_map.hpp"
#include "core/features.hpp"
#include "core/guard_bits.hpp"
#include "core/pages.hpp"

namespace tilewise::core {

struct AttentionProblem {
  Batch batch;
  int heads = 0;
  int kv_heads = 0;
  int head_dim = 0;
  int value_dim = 0;
  Constant scale;
  Band band;
  Strided q, k, v, out;
  Strided lse;  // null when not wanted
  // For backward; null when not wanted. A row's RowStatistics with its extra logit included and
  // dropout ignored: the maximum in column 0 and the sum in column 1.
  Strided state;
  bool has_guard_bits = false;  // in the state's further columns
  Features features;
  Pages pages;
  // Given only when a row's result needs no more of the sequence than its group has in common:
  // with no left window, no padding, no slopes that differ by sequence, and no batch invariance.
  SharedPrefixes shared_prefixes;
  bool batch_invariant = false;
  // What a GPU may give up for speed. The first is set only for FP32, and the second only for
  // 16-bit inputs that are not paged.
  bool allows_tf32 = false;
  bool quantizes = false;
  // Neither comes with pages. The first counts from each sequence's start. The second summarises
  // the dense mask, and is a back end's to make.
  BlockMap blocks = {};
  BlockMap mask_blocks = {};

  [[nodiscard]] TILEWISE_INLINE bool is_sparse() const {
    return blocks.enabled() || mask_blocks.enabled();
  }

  [[nodiscard]] TILEWISE_INLINE int group_size() const { return heads / kv_heads; }

  // As in latent attention: V is the first columns of K, and need not be read again.
  [[nodiscard]] TILEWISE_INLINE bool values_lie_in_keys() const {
    return v.data == k.data && v.batch_stride == k.batch_stride && v.head_stride == k.head_stride &&
           v.row_stride == k.row_stride && v.column_stride == k.column_stride &&
           value_dim <= head_dim;
  }

  // Back ends are never handed such a problem.
  [[nodiscard]] TILEWISE_INLINE bool has_no_rows() const {
    return batch.sequences == 0 || batch.q_rows == 0 || heads == 0;
  }
};

// Back ends are handed these whatever their sizes: keys that no query sees still get a gradient.
struct BackwardProblem {
  AttentionProblem forward;
  Strided d_out;
  Strided d_lse;       // null stands for zero
  Strided dq, dk, dv;  // null when not wanted
  Features::Gradients d_features;
  bool deterministic = false;
};

struct Partial {
  Strided out;
  Strided lse;
};

inline constexpr int kMaxMergedParts = 256;

// The parts travel beside it. A packed result has one batch.
struct MergeProblem {
  int batches = 0;
  int rows = 0;
  int heads = 0;
  int value_dim = 0;
  Partial result;

  [[nodiscard]] TILEWISE_INLINE bool has_no_rows() const {
    return batches == 0 || rows == 0 || heads == 0;
  }
};

struct MergeBackwardProblem {
  MergeProblem forward;
  Partial part, d_result, d_part;
};

}  // namespace tilewise::core
