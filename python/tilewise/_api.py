"""The package's top-level functions. None of them imports PyTorch before it is needed."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, TypedDict, TypeVar, overload

from tilewise._call import BLOCK_SIZE, BlockSize, Inputs, Options, Window
from tilewise._dispatch import runner_for

if TYPE_CHECKING:
    from collections.abc import Callable, Mapping

    from torch import Tensor
    from torch.nn.attention.flex_attention import AuxRequest, BlockMask
    from typing_extensions import Unpack

# A torch.Tensor or a numpy.ndarray; unbound because either library may be absent.
Array = TypeVar("Array")


class _Keywords(TypedDict, total=False):
    causal: bool
    scale: float | None
    window: Window | None
    q_offsets: Any
    k_offsets: Any
    key_lengths: Any
    bias: Any
    mask: Any
    block_mask: Any
    block_size: BlockSize
    alibi_slopes: Any
    softcap: float | None
    sinks: Any
    dropout: float
    deterministic: bool
    q_scale: Any
    k_scale: Any
    v_scale: Any
    quantize: bool


@overload
def attention(
    q: Array, k: Array, v: Array, *, return_lse: Literal[False] = ..., **options: Unpack[_Keywords]
) -> Array: ...


@overload
def attention(
    q: Array, k: Array, v: Array, *, return_lse: Literal[True], **options: Unpack[_Keywords]
) -> tuple[Array, Array]: ...


@overload
def attention(
    q: Array, k: Array, v: Array, *, return_lse: bool, **options: Unpack[_Keywords]
) -> Array | tuple[Array, Array]: ...


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: Window | None = None,
    q_offsets: Array | None = None,
    k_offsets: Array | None = None,
    key_lengths: Array | None = None,
    bias: Array | None = None,
    mask: Array | None = None,
    block_mask: Array | None = None,
    block_size: BlockSize = BLOCK_SIZE,
    alibi_slopes: Array | None = None,
    softcap: float | None = None,
    sinks: Array | None = None,
    dropout: float = 0.0,
    deterministic: bool = False,
    q_scale: Array | None = None,
    k_scale: Array | None = None,
    v_scale: Array | None = None,
    quantize: bool = False,
    return_lse: bool = False,
) -> Array | tuple[Array, Array]:
    """Computes softmax(q @ k.T * scale) @ v exactly, in memory linear in the lengths.

    The arrays are all PyTorch tensors on one device, or all NumPy arrays, with any strides.
    Scores are scaled, capped, given ALiBi and the bias, and then masked, in that order.
    A query that sees no key gives an output of 0 and an LSE of -inf.
    With PyTorch, gradients flow from both results to q, k, v, bias, alibi_slopes and sinks,
    except in FP8, which has none.

    Args:
        q: (batch, queries, heads, dim). Packed sequences have no batch dimension, here or below.
        k: (batch, keys, kv_heads, dim), where kv_heads divides heads.
        v: (batch, keys, kv_heads, value_dim).
        causal: Hides keys after the diagonal, which joins a sequence's last query and last key.
        scale: Multiplies the scores; 1 / sqrt(dim) by default.
        window: (left, right): how many keys before and after the diagonal are visible.
            None leaves a side unbounded.
        q_offsets: (sequences + 1) integers rising from 0: where packed sequences start in q.
        k_offsets: The same for k and v.
        key_lengths: (sequences) integers: only that many of a sequence's keys exist.
        bias: Added to the scores; broadcasts to (batch, heads, queries, keys).
        mask: Boolean, true where a key is visible; broadcasts like bias.
        block_mask: Boolean, (batch, heads, blocks of queries, blocks of keys), broadcast over the
            first two. Only blocks that are true are seen, and the rest cost nothing. Packed
            sequences each have their own blocks. `tilewise.layouts` makes common ones.
        block_size: The queries and the keys in such a block, as one multiple of 16 or a pair.
        alibi_slopes: (heads) or (sequences, heads): slope times the distance from the diagonal
            is subtracted from a score.
        softcap: Scores become softcap * tanh(score / softcap).
        sinks: (heads): a logit that joins each row's denominator and has no value.
        dropout: The chance that a weight is zeroed after the softmax; the rest grow by
            1 / (1 - dropout). Follows torch.manual_seed, or numpy.random.seed.
        deterministic: Makes equal inputs give equal bits in the gradients too, at some cost in
            time on a GPU. Also on under torch.use_deterministic_algorithms.
        q_scale: Multiplies a q of float8_e4m3fn; broadcasts to (sequences, heads).
        k_scale: The same for k; broadcasts to (sequences, kv_heads).
        v_scale: The same for v.
        quantize: Has a GPU quantise float16 or bfloat16 inputs to FP8 and multiply those, which
            trades accuracy for speed. The CPU computes as usual.
        return_lse: Also returns the natural logarithm of each row's denominator.

    Returns:
        The output, (batch, queries, heads, value_dim) of q's type, or bfloat16 for float8 inputs.
        With return_lse, the output and the LSE: (batch, heads, queries) in float32, or float64 for
        float64 inputs.

    Raises:
        TypeError: An argument, or its element type, is not accepted.
        ValueError: A shape, device or value is wrong.
        RuntimeError: The device's back end cannot run on this machine.
    """
    features = (q_offsets, k_offsets, key_lengths, bias, mask, alibi_slopes, sinks)
    scoring = (causal, scale, window, softcap, dropout)
    result: tuple[Array, Array] = runner_for(q, "q").attention(
        Inputs(q, k, v, *features, None, q_scale, k_scale, v_scale, block_mask),
        Options(*scoring, False, False, deterministic, quantize, False, block_size),
        return_lse,
    )
    return result if return_lse else result[0]


def merge(*parts: tuple[Array, Array]) -> tuple[Array, Array]:
    """Joins attention over disjoint sets of keys into attention over all of them.

    With PyTorch, gradients flow from both results to every part.

    Args:
        parts: 1 to 256 pairs (out, lse) from `attention(..., return_lse=True)` for the same
            queries. A row whose LSE is -inf adds nothing, whatever its output holds.

    Returns:
        The joint (out, lse), laid out like each part.
    """
    if not parts:
        raise ValueError("merge was given no parts; it needs at least one pair (out, lse)")
    if len(parts) == 1 and _holds_pairs(parts[0]):
        raise TypeError("merge was given one sequence of parts; unpack it: merge(*parts)")
    for index, part in enumerate(parts):
        if not isinstance(part, (tuple, list)) or len(part) != 2:
            raise TypeError(f"part {index} must be a pair (out, lse), as return_lse=True gives")
    arrays = tuple(array for part in parts for array in part)
    return runner_for(arrays[0], "part 0's out").merge(arrays)


def _holds_pairs(part: object) -> bool:
    return isinstance(part, (tuple, list)) and len(part) > 0 and isinstance(part[0], (tuple, list))


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Stands in for `torch.nn.functional.scaled_dot_product_attention`.

    The layout is (..., heads, sequence, dim) and `is_causal` aligns top-left, as in PyTorch.
    """
    from tilewise import _sdpa

    return _sdpa.attention(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor] | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Mapping[str, Any] | None = None,
    *,
    return_aux: AuxRequest | None = None,
) -> Any:
    """Stands in for `torch.nn.attention.flex_attention.flex_attention`, and needs no torch.compile.

    The layout is (batch, heads, sequence, dim). `score_mod(score, batch, head, query, key)` and the
    block mask's `mask_mod(batch, head, query, key)` are traced on every call, and compiled into the
    kernels when they are new. Gradients also flow to the tensors that `score_mod` captures.

    Returns:
        The output; with return_lse, it and the LSE; with return_aux, it and PyTorch's AuxOutput.

    Raises:
        NotImplementedError: A function uses an operation that cannot be translated.
        RuntimeError: A new function is to run on the CPU, and there is no C++ compiler.
    """
    import tilewise._flex.attention

    functions = (score_mod, block_mask)
    return tilewise._flex.attention.attention(
        query, key, value, *functions, scale, enable_gqa, return_lse, kernel_options, return_aux
    )
