#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include <tilewise/execution.hpp>
#include <tilewise/sequences.hpp>
#include <tilewise/tensor.hpp>

namespace tilewise {

struct PagedCacheOptions {
  int layers = 0;
  int kv_heads = 0;
  int head_dim = 0;
  std::optional<int> value_dim = {};  ///< `head_dim` when empty
  int page_size = 16;
  DType dtype = DType::Float32;
  Device device = {};
  /// In every layer a query sees at most this many keys before its own. Older pages are given back.
  std::optional<std::int64_t> window = {};
  /// (layers, kv_heads), for Float8E4M3 pages, as in PagedAttentionTensors. Must outlive the cache.
  std::optional<TensorView> k_scale = {};
  std::optional<TensorView> v_scale = {};
  bool batch_invariant = false;  ///< as in PagedAttentionOptions
  /// Stores only keys. A value is its key's first `value_dim` columns, and shares `k_scale`.
  bool latent = false;
};

/// The shape of a step that is refilled in place, so that one captured graph can serve many.
struct StepCapacity {
  int sequences = 0;
  int max_length = 0;  ///< of a sequence, with its new tokens
  int tokens = 1;      ///< Every sequence gets exactly this many.
  /// Reads shared prefixes once. That takes one more kernel, even when nothing is shared.
  bool shared_prefixes = false;
};

/// One layer's tensors. A row is a new token; the rows of a step's sequences follow each other.
struct StepTensors {
  TensorView q = {};  ///< (rows, heads, head_dim)
  /// (rows, kv_heads, head_dim) and (rows, kv_heads, value_dim). Omitted if already written.
  /// A latent cache takes no `v`.
  std::optional<TensorView> k = {};
  std::optional<TensorView> v = {};
  TensorView out = {};                 ///< Output: (rows, heads, value_dim)
  std::optional<TensorView> lse = {};  ///< Output: (heads, rows)

  /// As in AppendTensors: q and k are rotated on their way, and not changed.
  std::optional<TensorView> rotary_cos = {};
  std::optional<TensorView> rotary_sin = {};
  std::optional<TensorView> positions = {};  ///< (rows): for the rotation, in place of the step's

  /// As in PagedAttentionTensors, with `tree_mask` (rows, width).
  std::optional<TensorView> alibi_slopes = {};
  std::optional<TensorView> sinks = {};
  std::optional<TensorView> tree_mask = {};
  std::optional<TensorView> q_scale = {};
};

struct StepOptions {
  std::optional<double> scale = {};
  std::optional<std::int64_t> window = {};  ///< This layer's, if it is less than the cache's.
  std::optional<double> softcap = {};
  bool rotary_interleaved = false;
  bool allow_tf32 = false;

  friend bool operator==(const StepOptions&, const StepOptions&) = default;
};

/// The slots reserved for some new tokens, and the tables that all layers use. Copies are one step.
///
/// It is finished when every layer has been written, and only then can its tokens be found, or its
/// sequences be forked or appended to. Truncating or freeing one of them abandons it.
class PagedStep {
 public:
  /// (rows), Int32, in the step's buffer: each new token's position in its sequence.
  [[nodiscard]] TensorView positions() const;

  /// How large `Execution::workspace` must be for `attention`, in any layer.
  [[nodiscard]] std::size_t workspace_bytes(const StepTensors& tensors,
                                            const StepOptions& options = {}) const;

  /// Writes the layer's new keys and values, and computes causal attention for the new tokens.
  void attention(int layer, const StepTensors& tensors, const StepOptions& options = {},
                 const Execution& execution = {});

  /// Only writes them. For a latent cache, `v` is `{}`.
  void write(int layer, const TensorView& k, const TensorView& v, const Execution& execution = {});

  /// Finishes a step whose writes the cache did not see, such as those of a replayed graph.
  void commit();

 private:
  friend class PagedKVCache;
  class State;
  explicit PagedStep(std::shared_ptr<State> state);
  std::shared_ptr<State> state_;
};

/// Keys and values of many sequences, for all layers, in pages that equal prefixes share.
///
/// Copies are one cache. Any thread may call it and its steps; calls take turns. On a GPU, all its
/// work must go to one stream, or be ordered by the caller. A call that is refused changes nothing.
class PagedKVCache {
 public:
  /// The bytes of one page, with its keys and values in all layers.
  [[nodiscard]] static std::size_t page_bytes(const PagedCacheOptions& options);

  /// Makes as many pages as fit in `pool`. Like a step's buffer, that is memory on the cache's
  /// device, aligned to 16 bytes, whose contents do not matter and which the caller keeps alive.
  PagedKVCache(const PagedCacheOptions& options, std::span<std::byte> pool);

  /// A new sequence, which holds the longest prefix of `tokens` that is cached in the namespace.
  /// `length` tells how long that is. The caller appends the rest.
  [[nodiscard]] SequenceId add(std::span<const Token> tokens = {},
                               std::string_view name_space = {});
  [[nodiscard]] SequenceId fork(SequenceId sequence);
  void truncate(SequenceId sequence, int length);
  void free(SequenceId sequence);

  /// Whether `append` would find enough pages.
  [[nodiscard]] bool fits(std::span<const NewTokens> batch) const;

  /// Reserves slots, copies shared pages that are about to be written, and fills `buffer`, of at
  /// least `step_bytes(batch)`, with the step's tables. Does not wait for a GPU. Throws PoolFull.
  [[nodiscard]] PagedStep append(std::span<const NewTokens> batch, std::span<std::byte> buffer,
                                 const Execution& execution = {});
  [[nodiscard]] std::size_t step_bytes(std::span<const NewTokens> batch) const;

  /// A step that holds only padding, in a buffer of at least `step_bytes(capacity)`.
  [[nodiscard]] PagedStep fixed_step(const StepCapacity& capacity, std::span<std::byte> buffer,
                                     const Execution& execution = {});
  [[nodiscard]] std::size_t step_bytes(const StepCapacity& capacity) const;
  /// Appends by refilling a fixed step. The rows after the batch's are padding, with output 0.
  void append(std::span<const NewTokens> batch, PagedStep& step, const Execution& execution = {});

  [[nodiscard]] int length(SequenceId sequence) const;
  /// The sequence's pages, in order; -1 for one that was given back.
  [[nodiscard]] std::vector<std::int32_t> block_table(SequenceId sequence) const;
  [[nodiscard]] CacheStats stats() const;

  /// (pages, page_size, kv_heads, dim)
  [[nodiscard]] TensorView k_pages(int layer) const;
  [[nodiscard]] TensorView v_pages(int layer) const;

 private:
  friend class PagedStep;
  friend struct CacheInternals;
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace tilewise
