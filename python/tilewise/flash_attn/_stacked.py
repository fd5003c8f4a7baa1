"""flash-attn's functions for Q, K and V, or K and V, stacked in one tensor. Nothing is copied."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tilewise.flash_attn._functions import flash_attn_func, flash_attn_varlen_func

if TYPE_CHECKING:
    from torch import Tensor


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` for a `qkv` of shape (batch, sequence, 3, heads, dim)."""
    q, k, v = _unstack("qkv", qkv, "batch", "sequence")
    scoring = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    return flash_attn_func(q, k, v, *scoring, deterministic, return_attn_probs)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` for a `kv` of shape (batch, keys, 2, kv_heads, dim)."""
    k, v = _unstack("kv", kv, "batch", "keys")
    scoring = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    return flash_attn_func(q, k, v, *scoring, deterministic, return_attn_probs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` for a `qkv` of shape (total rows, 3, heads, dim)."""
    q, k, v = _unstack("qkv", qkv, "total rows")
    scoring = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    options = (*scoring, deterministic, return_attn_probs)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *options)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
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
) -> Any:
    """`flash_attn_varlen_func` for a `kv` of shape (total keys, 2, kv_heads, dim)."""
    k, v = _unstack("kv", kv, "total keys")
    scoring = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    options = (*scoring, deterministic, return_attn_probs)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *options
    )


def _unstack(name: str, stack: Tensor, *leading: str) -> tuple[Tensor, ...]:
    """`name` has a letter for each tensor in the stack."""
    if not hasattr(stack, "unbind"):
        raise TypeError(f"{name} is a {type(stack).__name__}; it must be a torch.Tensor")
    if stack.ndim != len(leading) + 3 or stack.shape[-3] != len(name):
        raise ValueError(
            f"{name} has shape {tuple(stack.shape)}; "
            f"expected ({', '.join(leading)}, {len(name)}, heads, dim)"
        )
    return stack.unbind(-3)
