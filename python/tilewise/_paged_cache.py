"""A KV cache that manages its own pages. Its logic is in C++; this allocates and forwards."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, overload

from tilewise import _core
from tilewise._call import CacheOptions, PagedOptions, StepInputs

if TYPE_CHECKING:
    import torch
    from torch import Tensor


class CacheStats(NamedTuple):
    """`pages` is the sum of `used_pages`, `cached_pages` and `free_pages`."""

    sequences: int
    pages: int
    used_pages: int
    cached_pages: int
    free_pages: int
    shared_pages: int
    saved_pages: int
    wasted_slots: int


class PagedKVCache:
    """Keys and values of many sequences, for all layers, in pages that equal prefixes share.

    A call that raises changes nothing. Any thread may call it; on a GPU, use one stream for it.

    Args:
        pages: The pool's size. A page holds its keys and values in every layer.
        bytes: The same, as the most memory to take.
        page_size: Tokens in a page.
        value_dim: head_dim by default.
        dtype: float16, bfloat16, float32 or float8_e4m3fn; on the CPU, also float64.
        window: In every layer a query sees at most this many keys before its own. Older pages
            are given back.
        k_scale: (layers, kv_heads), for float8 pages: a key is what is stored times its scale.
        v_scale: The same for values.
        batch_invariant: As in `paged_attention`.
        latent: Stores only keys. A value is its key's first value_dim columns, and shares k_scale.

    Attributes:
        k_pages: The pool's keys, (layers, pages, page_size, kv_heads, head_dim).
        v_pages: Its values.
    """

    def __init__(
        self,
        layers: int,
        kv_heads: int,
        head_dim: int,
        *,
        pages: int | None = None,
        bytes: int | None = None,
        page_size: int = 16,
        value_dim: int | None = None,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        window: int | None = None,
        k_scale: Tensor | None = None,
        v_scale: Tensor | None = None,
        batch_invariant: bool = False,
        latent: bool = False,
    ) -> None:
        import torch

        from tilewise import _torch, _torch_step

        # Importing tilewise must not import PyTorch, and importing in each call would be slow.
        self._torch, self._torch_step = _torch, _torch_step
        sample = torch.empty(0, dtype=dtype, device=device)
        value_dim = head_dim if value_dim is None else value_dim
        scales = (
            None if x is None else torch.as_tensor(x).detach().to(sample.device, copy=True).float()
            for x in (k_scale, v_scale)
        )
        # Keeps the scales alive.
        self._options = CacheOptions(
            layers,
            kv_heads,
            head_dim,
            value_dim,
            page_size,
            sample,
            window,
            next(scales),
            next(scales),
            batch_invariant,
            latent,
        )
        page_bytes = _core.PagedKVCache.page_bytes(_torch.LIBRARY, self._options)
        pages = _count_pages(pages, bytes, page_bytes)
        self._pool = sample.new_empty(pages * page_bytes // sample.itemsize)
        self._native = _core.PagedKVCache(
            _torch.LIBRARY, self._options, self._pool.data_ptr(), self._pool.nbytes
        )
        self.page_size = page_size
        slots = (layers, pages, page_size, kv_heads)
        keys = layers * pages * page_size * kv_heads * head_dim
        self.k_pages = self._pool[:keys].view(*slots, head_dim)
        self.v_pages = (
            self.k_pages[..., :value_dim] if latent else self._pool[keys:].view(*slots, value_dim)
        )

    def add(self, tokens: Sequence[int] = (), *, namespace: str = "") -> int:
        """Starts a sequence with the longest prefix of `tokens` that is cached in the namespace.

        `length` tells how long that prefix is. The caller appends the rest.
        """
        if not isinstance(namespace, str):
            raise TypeError(f"namespace is a {type(namespace).__name__}; it must be a str")
        return self._native.add(tokens, namespace)

    def append(
        self,
        sequences: Sequence[int],
        tokens: Sequence[Sequence[int]] | None = None,
        *,
        counts: Sequence[int] | None = None,
        step: PagedStep | None = None,
    ) -> PagedStep:
        """Reserves slots for new tokens, and returns the step that fills them in each layer.

        Args:
            tokens: A list of token ids for each sequence.
            counts: Or how many anonymous tokens each gets. Neither they nor what follows them can
                be found by `add`.
            step: A `fixed_step` to refill.

        Raises:
            PoolFullError: Too few pages are free or cached.
        """
        library = self._torch.LIBRARY
        if step is None:
            made = self._native.append(library, self._pool, sequences, tokens, counts)
            return PagedStep(self, *made)
        if not isinstance(step, PagedStep):
            raise TypeError(f"step is a {type(step).__name__}; it must come from fixed_step")
        self._native.refill(library, step._native, sequences, tokens, counts)
        return step

    def fits(
        self,
        sequences: Sequence[int],
        tokens: Sequence[Sequence[int]] | None = None,
        *,
        counts: Sequence[int] | None = None,
    ) -> bool:
        """Whether that `append` would find enough pages."""
        return self._native.fits(sequences, tokens, counts)

    def fixed_step(
        self, sequences: int, max_length: int, *, tokens: int = 1, shared_prefixes: bool = False
    ) -> PagedStep:
        """A step that `append` refills in place, so that one CUDA graph can serve many.

        It has `sequences * tokens` rows. Those that a batch leaves over are padding.

        Args:
            max_length: The most tokens that a sequence may have, with its new ones.
            tokens: How many new tokens every sequence gets.
            shared_prefixes: Reads them once. That takes one more kernel, even when none is shared.
        """
        made = self._native.fixed_step(
            self._torch.LIBRARY, self._pool, sequences, max_length, tokens, bool(shared_prefixes)
        )
        return PagedStep(self, *made)

    def fork(self, sequence: int) -> int:
        """A new sequence that shares all its pages."""
        return self._native.fork(sequence)

    def truncate(self, sequence: int, length: int) -> None:
        """Keeps only the first `length` tokens."""
        self._native.truncate(sequence, length)

    def free(self, sequence: int) -> None:
        """Ends a sequence. Its tokens can still be found until their pages are evicted."""
        self._native.free(sequence)

    def length(self, sequence: int) -> int:
        return self._native.length(sequence)

    def block_table(self, sequence: int) -> list[int]:
        """The sequence's pages, in order; -1 for one that was given back."""
        return self._native.block_table(sequence)

    def stats(self) -> CacheStats:
        return CacheStats(*self._native.stats())


class PagedStep:
    """The slots and tables of one `PagedKVCache.append`. A row is a new token.

    It is finished when every layer has been written. Only then can its tokens be found, and its
    sequences be forked or appended to. Truncating or freeing one of them abandons it.
    """

    def __init__(
        self, cache: PagedKVCache, native: _core.PagedStep, buffer: Tensor, rows: int
    ) -> None:
        self._cache, self._native, self._buffer, self._rows = cache, native, buffer, rows

    @cached_property
    def positions(self) -> Tensor:
        """(rows), int32: each new token's position in its sequence."""
        import torch

        return self._buffer[: self._rows].view(torch.int32)

    @overload
    def attention(
        self,
        layer: int,
        q: Tensor,
        k: Tensor | None = ...,
        v: Tensor | None = ...,
        *,
        return_lse: Literal[False] = ...,
        **options: Any,
    ) -> Tensor: ...

    @overload
    def attention(
        self,
        layer: int,
        q: Tensor,
        k: Tensor | None = ...,
        v: Tensor | None = ...,
        *,
        return_lse: Literal[True],
        **options: Any,
    ) -> tuple[Tensor, Tensor]: ...

    def attention(  # type: ignore[misc]
        self,
        layer: int,
        q: Tensor,
        k: Tensor | None = None,
        v: Tensor | None = None,
        *,
        scale: float | None = None,
        window: int | None = None,
        softcap: float | None = None,
        alibi_slopes: Tensor | None = None,
        sinks: Tensor | None = None,
        tree_mask: Tensor | None = None,
        q_scale: Tensor | None = None,
        rotary_cos: Tensor | None = None,
        rotary_sin: Tensor | None = None,
        rotary_interleaved: bool = False,
        positions: Tensor | None = None,
        return_lse: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Writes a layer's new keys and values, and computes causal attention for the new tokens.

        The options not listed here are those of `paged_attention` and `append_kv`.

        Args:
            q: (rows, heads, head_dim).
            k: (rows, kv_heads, head_dim). Omit k and v if the layer is already written.
            v: (rows, kv_heads, value_dim). A latent cache takes none.
            window: How many keys before its own a query sees in this layer; at most the cache's.
            tree_mask: (rows, width).
            positions: (rows): for the rotation, in place of the step's.

        Returns:
            (rows, heads, value_dim), and with `return_lse` also the LSE, (heads, rows).
        """
        result: tuple[Tensor, Tensor] = self._cache._torch_step.attention(
            self._native,
            layer,
            StepInputs(
                q, k, v, rotary_cos, rotary_sin, positions, alibi_slopes, sinks, tree_mask, q_scale
            ),
            PagedOptions(scale=scale, softcap=softcap),
            window,
            bool(rotary_interleaved),
            self._cache._options.value_dim,
            bool(return_lse),
        )
        return result if return_lse else result[0]

    def write(self, layer: int, k: Tensor, v: Tensor | None = None) -> None:
        """Only writes a layer's new keys and values."""
        self._cache._torch_step.write(self._native, layer, k, v)

    def commit(self) -> None:
        """Finishes a step whose writes the cache did not see, such as a replayed graph's."""
        self._native.commit()


def _count_pages(pages: int | None, size: int | None, page_bytes: int) -> int:
    if (pages is None) == (size is None):
        raise TypeError("exactly one of pages and bytes must be given")
    name, given, unit = ("bytes", size, page_bytes) if pages is None else ("pages", pages, 1)
    if given is None or not hasattr(given, "__index__"):
        raise TypeError(f"{name} is a {type(given).__name__}; it must be an integer")
    if given < unit:
        raise ValueError(f"{name} is {given}; it must be at least {unit}, for one page")
    return operator.index(given) // unit
