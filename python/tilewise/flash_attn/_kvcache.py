"""flash-attn's function over a KV cache."""

from __future__ import annotations

import re
from numbers import Integral
from typing import TYPE_CHECKING, Any

from tilewise._call import AppendInputs, PagedInputs, PagedOptions
from tilewise._dispatch import runner_for
from tilewise.flash_attn._options import cap_of, window_of

if TYPE_CHECKING:
    from torch import Tensor

# Our arguments' names, and theirs.
_CACHE_NAMES = {
    "k_pages": "k_cache",
    "v_pages": "v_cache",
    "key_lengths": "cache_seqlens",
    "key_starts": "cache_leftpad",
    "scale": "softmax_scale",
    "window": "window_size",
}


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Attention over a cache, after `k` and `v`, if given, are written to it in place.

    The caches are (batch, capacity, kv_heads, dim), of which `cache_batch_idx` picks rows, or with
    `block_table` (pages, page_size, kv_heads, dim) for any page size. `cache_seqlens` counts the
    slots in use before the call, `cache_leftpad` included, and is not advanced. The rotary tables
    rotate q and k by positions that start at `cache_seqlens`; a sequence's queries all take the
    first of them unless the call is causal or windowed. `num_splits` is a hint that is not needed.

    Returns the output; with `return_softmax_lse`, also the LSE of shape (batch, heads, queries).
    There is no gradient.
    """
    runner = runner_for(q, "q")
    table = block_table if cache_batch_idx is None else _as_table(cache_batch_idx, block_table)
    lengths: Any = cache_seqlens
    if isinstance(lengths, Integral):
        lengths = _filled(q, int(lengths))
    options = PagedOptions(causal, softmax_scale, window_of(window_size), cap_of(softcap))
    inputs = PagedInputs(
        q, k_cache, v_cache, table, lengths, cache_leftpad, alibi_slopes=alibi_slopes
    )
    rotates = rotary_cos is not None or rotary_sin is not None
    try:
        if k is not None or v is not None or rotates:
            new_rows = AppendInputs(
                k,
                v,
                k_cache,
                v_cache,
                key_lengths=lengths,
                block_table=table,
                rotary_cos=rotary_cos,
                rotary_sin=rotary_sin,
                q=q if rotates else None,
            )
            inputs = _append(new_rows, inputs, options, bool(rotary_interleaved))
        result = runner.paged_attention(inputs, options, return_softmax_lse, None)
    except (TypeError, ValueError) as error:
        names = {} if cache_batch_idx is None else {"block_table": "cache_batch_idx"}
        if block_table is None:  # Each entry of the cache was taken for one page.
            names |= {"page": "cache entry", "pages": "entries"}
        _rename(error, _CACHE_NAMES | names)
        raise
    return result if return_softmax_lse else result[0]


def _append(
    new_rows: AppendInputs, inputs: PagedInputs, options: PagedOptions, interleaved: bool
) -> PagedInputs:
    """Returns the inputs of the attention that follows."""
    runner = runner_for(inputs.q, "q")
    lengths = _lengths_after(new_rows.key_lengths, new_rows.k, new_rows.v)
    inputs = inputs._replace(key_lengths=lengths)
    try:
        runner.check_paged_attention(inputs, options)  # so that an error leaves the cache alone
    except ValueError as error:
        error.args = (re.sub(r"key_lengths\[\d+\]", r"\g<0> plus k's tokens", str(error)),)
        raise
    queries_advance = bool(options.causal) or options.window is not None
    rotated = runner.append(new_rows, interleaved, queries_advance)
    return inputs if new_rows.q is None else inputs._replace(q=rotated)


def _rename(error: Exception, names: dict[str, str]) -> None:
    message = re.sub(r"\w+", lambda word: names.get(word[0], word[0]), str(error))
    message = re.sub(r"(?<=cache_batch_idx\[)(\d+), 0", r"\1", message)
    error.args = (re.sub(r"(?<=cache)'(?= )", "'s", message),)


def _as_table(cache_batch_idx: Tensor, block_table: Tensor | None) -> Tensor:
    if block_table is not None:
        raise ValueError("cache_batch_idx was given with block_table; expected at most one")
    if getattr(cache_batch_idx, "ndim", None) != 1:
        raise TypeError("cache_batch_idx must be a tensor of shape (batch)")
    return cache_batch_idx[:, None]


def _filled(q: Tensor, length: int) -> Tensor:
    import torch

    return q.new_full(q.shape[:1], length, dtype=torch.int64)


def _lengths_after(lengths: Tensor | None, k: Tensor | None, v: Tensor | None) -> Tensor:
    if k is None or v is None:
        raise ValueError(
            f"{'k' if k is None else 'v'} is None; appending, and so rotating, needs both k and v"
        )
    if getattr(k, "ndim", None) != 4:
        raise ValueError("k must be a tensor of shape (batch, new tokens, kv_heads, dim)")
    if lengths is None:
        raise ValueError("cache_seqlens is None; with k and v it must say where they go")
    if not hasattr(lengths, "shape"):
        raise TypeError(
            f"cache_seqlens is a {type(lengths).__name__}; it must be an integer or a tensor"
        )
    return lengths + k.shape[1]
