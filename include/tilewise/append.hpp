#pragma once

#include <optional>

#include <tilewise/execution.hpp>
#include <tilewise/tensor.hpp>

namespace tilewise {

/// New keys and values, and where in a paged cache they go. All are on one device.
///
/// Packed rows have no first dimension in `k`, `v`, `q`, `q_out`, `slots` and `positions`.
/// Indices are Int32 or Int64. For latent attention, whose values are the first columns of its
/// keys, `v` and `v_pages` are both left as they are initialised here.
struct AppendTensors {
  TensorView k = {};  ///< (sequences, tokens, kv_heads, dim)
  TensorView v = {};  ///< (sequences, tokens, kv_heads, value_dim), of k's type
  /// Output: (pages, page_size, kv_heads, dim), of k's type or Float8E4M3.
  TensorView k_pages = {};
  TensorView v_pages = {};  ///< Output: (pages, page_size, kv_heads, value_dim)

  /// Either (sequences, tokens): page * page_size + offset. A negative slot is skipped.
  std::optional<TensorView> slots = {};
  /// Or (sequences): how many slots each sequence has used so far. It is not advanced.
  std::optional<TensorView> key_lengths = {};
  /// With `key_lengths`, as in PagedAttentionTensors; `offsets` cuts packed rows into sequences.
  std::optional<TensorView> block_table = {};
  std::optional<TensorView> offsets = {};

  /// (kv_heads), for Float8E4M3 pages: what is stored is divided by it, and saturates.
  std::optional<TensorView> k_scale = {};
  std::optional<TensorView> v_scale = {};

  /// (positions, pairs), of any floating type: rotates the first 2 * pairs components of k and q.
  std::optional<TensorView> rotary_cos = {};
  std::optional<TensorView> rotary_sin = {};
  /// (sequences, tokens): each row's position. Without it they count on from `key_lengths`.
  std::optional<TensorView> positions = {};
  /// (sequences, queries, heads, dim), of k's type, to be rotated into `q_out`, which may be `q`.
  /// `queries` equals `tokens`, unless positions count on from `key_lengths` in an unpacked batch.
  std::optional<TensorView> q = {};
  std::optional<TensorView> q_out = {};
};

struct AppendOptions {
  /// A pair is two neighbours (GPT-J), not components `pairs` apart (GPT-NeoX, Llama).
  bool rotary_interleaved = false;
  /// False gives all of a sequence's queries the position `key_lengths`.
  bool queries_advance = true;
};

/// Writes the rows in one kernel. Needs no workspace. On the CPU, a sequence that has no room for
/// all its rows, a page or slot outside the pool, or a position outside the rotary table is an
/// error. A GPU skips that sequence or row, and reports it only in checking mode.
void append(const AppendTensors& tensors, const AppendOptions& options = {},
            const Execution& execution = {});

}  // namespace tilewise
