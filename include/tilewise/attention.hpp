#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include <tilewise/execution.hpp>
#include <tilewise/tensor.hpp>
#include <tilewise/variant.hpp>

namespace tilewise {

/// The tensors of one attention call, all on one device.
///
/// Packed sequences have no batch dimension: each shape below loses its first entry, and
/// `queries` and `keys` count the rows of all sequences together.
struct AttentionTensors {
  TensorView q = {};  ///< (batch, queries, heads, dim)
  TensorView k = {};  ///< (batch, keys, kv_heads, dim); kv_heads divides heads
  TensorView v = {};  ///< (batch, keys, kv_heads, value_dim)
  /// Output: (batch, queries, heads, value_dim), of q's type, or BFloat16 for Float8E4M3 inputs.
  TensorView out = {};

  /// Output: (batch, heads, queries), the natural logarithm of each row's softmax denominator.
  /// Float32, or Float64 for Float64 inputs.
  std::optional<TensorView> lse = {};

  /// Packed sequences: (sequences + 1), Int32 or Int64, rising from 0 to the number of rows.
  std::optional<TensorView> q_offsets = {};
  std::optional<TensorView> k_offsets = {};
  /// (sequences), Int32 or Int64: only that many of a sequence's keys exist.
  std::optional<TensorView> key_lengths = {};

  /// Added to the scores. Any floating type; broadcasts to (batch, heads, queries, keys).
  std::optional<TensorView> bias = {};
  /// Bool, true where a key is visible; broadcasts like `bias`.
  std::optional<TensorView> mask = {};
  /// (heads) or (sequences, heads): slope times the distance from the diagonal is subtracted.
  std::optional<TensorView> alibi_slopes = {};
  /// (heads): a logit that joins each row's denominator and has no value.
  std::optional<TensorView> sinks = {};

  /// One Int64, needed for dropout. It is read when the kernel runs, so a replayed graph can see a
  /// new one. One seed drops the same weights on every back end.
  std::optional<TensorView> dropout_seed = {};

  /// Output, needed only by a later backward pass: (batch, heads, queries, `state_columns`), of the
  /// LSE's type. What it holds is private, and valid only for the same release and kind of device.
  std::optional<TensorView> state = {};

  /// Only for Float8E4M3 inputs, which they multiply. Any floating type; `q_scale` broadcasts to
  /// (sequences, heads), and the others to (sequences, kv_heads).
  std::optional<TensorView> q_scale = {};
  std::optional<TensorView> k_scale = {};
  std::optional<TensorView> v_scale = {};

  /// Bool, (batch, heads, blocks of queries, blocks of keys): only blocks that are true are seen,
  /// and kernels skip the rest. It broadcasts over the first two, and has a batch dimension for
  /// packed sequences too. Each sequence's blocks start at its first query and key.
  std::optional<TensorView> block_mask = {};
  /// Of `block_mask`'s shape: true for blocks all of whose keys the variant's `visible` would show,
  /// so that it need not be asked.
  std::optional<TensorView> full_blocks = {};

  /// For `AttentionOptions::variant`. Numbers may differ from the planned ones.
  std::vector<Parameter> parameters = {};
};

/// Where the diagonal lies when a sequence has unequal numbers of queries and keys.
enum class Alignment : std::uint8_t {
  BottomRight,  ///< The last query is on the last key.
  TopLeft,      ///< The first query is on the first key.
};

/// Scores are scaled, capped, given ALiBi and the bias, handed to the variant, and then masked.
struct AttentionOptions {
  std::optional<double> scale = {};  ///< 1 / sqrt(dim) when empty
  bool causal = false;
  /// How many keys before and after the diagonal are visible; unbounded when empty.
  std::optional<std::int64_t> window_left = {};
  std::optional<std::int64_t> window_right = {};
  Alignment alignment = Alignment::BottomRight;
  std::optional<double> softcap = {};  ///< Scores become softcap * tanh(score / softcap).
  /// The chance that a weight is zeroed after the softmax; the rest grow by 1 / (1 - dropout).
  double dropout = 0;
  /// Lets a GPU multiply Float32 inputs as TF32, which keeps 10 bits of their fractions.
  bool allow_tf32 = false;
  /// Has a GPU quantise Float16 or BFloat16 inputs to FP8 in the workspace, and multiply those.
  /// The CPU computes as usual. There is no backward pass, as there is none for Float8E4M3 inputs.
  bool quantize = false;
  /// The size of `block_mask`'s blocks: multiples of 16. Multiples of 128 are fastest.
  std::int64_t block_queries = 128;
  std::int64_t block_keys = 128;
  Variant variant = {};
};

/// A checked call with its kernel chosen. Immutable, cheap to copy, and usable from any thread.
class AttentionPlan {
 public:
  /// Checks the arguments, and compiles or loads what is needed. Reads no tensor's memory.
  explicit AttentionPlan(const AttentionTensors& tensors, const AttentionOptions& options = {});

  /// How large `Execution::workspace` must be. Zero on the CPU.
  [[nodiscard]] std::size_t workspace_bytes() const noexcept;

  /// Computes attention for tensors with the planned shapes, strides, types and device.
  /// On a GPU it only launches: it allocates nothing, does not wait, and can be captured in a
  /// graph. Only tensors aligned otherwise than the planned ones may make it compile another
  /// kernel.
  void run(const AttentionTensors& tensors, const Execution& execution = {}) const;

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

/// The last size of `AttentionTensors::state`. A state with 2 columns is taken too: it saves about
/// a byte for each 16-bit output, and leaves several times the error in dQ where scores are peaked.
[[nodiscard]] std::int64_t state_columns(DType type, std::int64_t value_dim);

[[nodiscard]] inline AttentionPlan plan(const AttentionTensors& tensors,
                                        const AttentionOptions& options = {}) {
  return AttentionPlan(tensors, options);
}

}  // namespace tilewise
