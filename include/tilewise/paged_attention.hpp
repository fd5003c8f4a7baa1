#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>

#include <tilewise/execution.hpp>
#include <tilewise/tensor.hpp>

namespace tilewise {

/// The tensors of one call over a paged cache, all on one device. A sequence's queries are aligned
/// with its last keys.
///
/// With `q_offsets`, sequences have any numbers of queries: `q`, `out`, `lse` and `tree_mask` lose
/// their first dimension, and `queries` counts the rows of all sequences together.
struct PagedAttentionTensors {
  TensorView q = {};  ///< (sequences, queries, heads, dim)
  /// (pages, page_size, kv_heads, dim), of q's type or Float8E4M3.
  TensorView k_pages = {};
  /// (pages, page_size, kv_heads, value_dim), of k_pages' type. For latent attention it is a view
  /// of k_pages' first columns, and a GPU then reads each page once.
  TensorView v_pages = {};
  /// Output: (sequences, queries, heads, value_dim), of q's type, or BFloat16 for a Float8E4M3 q.
  TensorView out = {};
  std::optional<TensorView> lse = {};  ///< Output: (sequences, heads, queries)

  /// (sequences, columns), Int32 or Int64: each sequence's pages, in order. An entry that holds no
  /// visible key is ignored. Without it, sequence s has the one page s.
  std::optional<TensorView> block_table = {};
  /// (sequences), Int32 or Int64: the slots in use, new keys included. Without it, all of them.
  std::optional<TensorView> key_lengths = {};
  /// (sequences), Int32 or Int64: how many of those slots are padding before the first key.
  std::optional<TensorView> key_starts = {};
  /// (sequences + 1), Int32 or Int64, rising from 0 to the number of rows.
  std::optional<TensorView> q_offsets = {};

  /// (kv_heads), for Float8E4M3 pages: a key or value is what is stored times its head's scale.
  std::optional<TensorView> k_scale = {};
  std::optional<TensorView> v_scale = {};

  std::optional<TensorView> alibi_slopes = {};  ///< as in AttentionTensors
  std::optional<TensorView> sinks = {};
  /// Bool, (sequences, queries, width): false at column c hides the key that the sequence's query c
  /// is aligned with. Keys that have no column are not hidden.
  std::optional<TensorView> tree_mask = {};

  /// Made by PagedKVCache, so that a prefix is read once for all the sequences that share it.
  /// What it holds is private.
  std::optional<TensorView> shared_prefixes = {};

  /// (heads), for a Float8E4M3 q, which it multiplies.
  std::optional<TensorView> q_scale = {};
};

/// These mean what they do in AttentionOptions.
struct PagedAttentionOptions {
  std::optional<double> scale = {};
  bool causal = false;
  std::optional<std::int64_t> window_left = {};
  std::optional<std::int64_t> window_right = {};
  std::optional<double> softcap = {};
  /// A row's bits then depend only on its query and the keys and values that it sees: not on other
  /// sequences, on pages or on how a prefill was cut into chunks. Keys are not split.
  bool batch_invariant = false;
  bool allow_tf32 = false;
};

/// A checked call with its kernels chosen, from shapes alone. Lengths, offsets and tables are read
/// when it runs, so one plan serves every layer and every replay of a graph.
class PagedAttentionPlan {
 public:
  explicit PagedAttentionPlan(const PagedAttentionTensors& tensors,
                              const PagedAttentionOptions& options = {});

  /// How large `Execution::workspace` must be. Zero on the CPU.
  [[nodiscard]] std::size_t workspace_bytes() const noexcept;

  /// As AttentionPlan::run.
  void run(const PagedAttentionTensors& tensors, const Execution& execution = {}) const;

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

}  // namespace tilewise
