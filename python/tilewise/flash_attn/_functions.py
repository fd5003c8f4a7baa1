"""flash-attn's functions for separate Q, K and V."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tilewise._call import Inputs, Options, PagedInputs, PagedOptions
from tilewise._dispatch import runner_for
from tilewise.flash_attn._options import (
    cap_of,
    refuse_dropout_mask,
    refuse_paged_dropout,
    window_of,
)

if TYPE_CHECKING:
    from torch import Tensor


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over (batch, sequence, heads, dim) tensors.

    A negative window side is unbounded, and a softcap of 0 or less is off. Returns the output;
    with `return_attn_probs`, also the LSE of shape (batch, heads, queries) and an empty tensor in
    place of the dropout mask. That mask is never formed, so `dropout_p` must then be 0.
    """
    inputs = Inputs(q, k, v, alibi_slopes=alibi_slopes)
    return _run(
        inputs,
        dropout_p,
        softmax_scale,
        causal,
        window_size,
        softcap,
        deterministic,
        return_attn_probs,
    )


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """`flash_attn_func` for packed (total rows, heads, dim) tensors; the LSE is (heads, rows).

    The offsets alone give the lengths, so the result does not depend on `max_seqlen_q` and
    `max_seqlen_k`. With `block_table`, k and v are (pages, page_size, kv_heads, dim) with any page
    size, and there is no dropout and no gradient.
    """
    if cu_seqlens_q is None or cu_seqlens_k is None:
        raise TypeError(
            "cu_seqlens_q or cu_seqlens_k is None; both must be tensors of offsets. "
            "flash_attn_func takes a batch"
        )
    if block_table is not None:
        refuse_paged_dropout(dropout_p)
        lengths = cu_seqlens_k[1:] - cu_seqlens_k[:-1]
        out, lse = runner_for(q, "q").paged_attention(
            PagedInputs(
                q, k, v, block_table, lengths, q_offsets=cu_seqlens_q, alibi_slopes=alibi_slopes
            ),
            PagedOptions(causal, softmax_scale, window_of(window_size), cap_of(softcap)),
            return_attn_probs,
            None,
        )
        return (out, lse, out.new_empty(0)) if return_attn_probs else out
    inputs = Inputs(q, k, v, cu_seqlens_q, cu_seqlens_k, alibi_slopes=alibi_slopes)
    return _run(
        inputs,
        dropout_p,
        softmax_scale,
        causal,
        window_size,
        softcap,
        deterministic,
        return_attn_probs,
    )


def _run(
    inputs: Inputs,
    dropout_p: float,
    scale: float | None,
    causal: bool,
    window_size: tuple[int, int],
    softcap: float,
    deterministic: bool,
    return_attn_probs: bool,
) -> Any:
    if return_attn_probs:
        refuse_dropout_mask("return_attn_probs", dropout_p)
    window, cap = window_of(window_size), cap_of(softcap)
    options = Options(causal, scale, window, cap, dropout_p, deterministic=deterministic)
    out, lse = runner_for(inputs.q, "q").attention(inputs, options, return_attn_probs)
    return (out, lse, out.new_empty(0)) if return_attn_probs else out
