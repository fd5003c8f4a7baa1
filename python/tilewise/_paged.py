"""Attention over a paged cache that the caller keeps, and appending to one."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, TypedDict, overload

from tilewise._api import Array
from tilewise._call import AppendInputs, PagedInputs, PagedOptions, Window
from tilewise._dispatch import runner_for

if TYPE_CHECKING:
    from typing_extensions import Unpack


def attend(
    inputs: PagedInputs, options: PagedOptions, wants_lse: bool = False, out: Any = None
) -> tuple[Any, Any]:
    """`paged_attention` with its private inputs too. The LSE may be None unless it is wanted."""
    return runner_for(inputs.q, "q").paged_attention(inputs, options, wants_lse, out)


def append(inputs: AppendInputs, interleaved: bool = False, queries_advance: bool = True) -> Any:
    """`append_kv`. Unless `queries_advance`, a sequence's queries all take its first position."""
    return runner_for(inputs.k, "k").append(inputs, bool(interleaved), queries_advance)


class _Keywords(TypedDict, total=False):
    q_offsets: Any
    causal: bool
    scale: float | None
    window: Window | None
    softcap: float | None
    alibi_slopes: Any
    sinks: Any
    tree_mask: Any
    q_scale: Any
    k_scale: Any
    v_scale: Any
    batch_invariant: bool
    out: Any


@overload
def paged_attention(
    q: Array,
    k_pages: Array,
    v_pages: Array,
    block_table: Array | None,
    key_lengths: Array | None,
    *,
    return_lse: Literal[False] = ...,
    **options: Unpack[_Keywords],
) -> Array: ...


@overload
def paged_attention(
    q: Array,
    k_pages: Array,
    v_pages: Array,
    block_table: Array | None,
    key_lengths: Array | None,
    *,
    return_lse: Literal[True],
    **options: Unpack[_Keywords],
) -> tuple[Array, Array]: ...


@overload
def paged_attention(
    q: Array,
    k_pages: Array,
    v_pages: Array,
    block_table: Array | None,
    key_lengths: Array | None,
    *,
    return_lse: bool,
    **options: Unpack[_Keywords],
) -> Array | tuple[Array, Array]: ...


def paged_attention(
    q: Array,
    k_pages: Array,
    v_pages: Array,
    block_table: Array | None,
    key_lengths: Array | None,
    *,
    q_offsets: Array | None = None,
    causal: bool = False,
    scale: float | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    alibi_slopes: Array | None = None,
    sinks: Array | None = None,
    tree_mask: Array | None = None,
    q_scale: Array | None = None,
    k_scale: Array | None = None,
    v_scale: Array | None = None,
    batch_invariant: bool = False,
    return_lse: bool = False,
    out: Array | None = None,
) -> Array | tuple[Array, Array]:
    """Computes `attention` over keys and values that lie in pages, reading them in place.

    A sequence's queries are aligned with its last keys. The results, the errors and the options
    not listed here are those of `attention`. There is no gradient.

    Args:
        q: (sequences, queries, heads, dim), or (total rows, heads, dim) with q_offsets.
        k_pages: (pages, page_size, kv_heads, dim), of q's type or float8_e4m3fn.
        v_pages: (pages, page_size, kv_heads, value_dim), of k_pages' type. For latent attention,
            pass k_pages[..., :value_dim]: a GPU then reads each page once.
        block_table: (sequences, columns) integers: each sequence's pages, in order. An entry that
            holds no visible key is ignored. None gives sequence s the one page s.
        key_lengths: (sequences) integers: how many keys each has, those of its queries included.
            None stands for all the slots of its pages.
        q_offsets: (sequences + 1) integers rising from 0: where each sequence starts in q.
        tree_mask: Boolean, (sequences, queries, width) or (total rows, width): false at column c
            hides the key of the sequence's query c. Not with a window or alibi_slopes.
        q_scale: (heads): multiplies a q of float8_e4m3fn, which needs pages of that type.
        k_scale: (kv_heads), for float8 pages: a key is what is stored times its head's scale.
        v_scale: The same for values.
        batch_invariant: Makes a row's bits depend only on its query and the keys and values that
            it sees: not on other sequences, on pages or on how a prefill was cut into chunks.
        out: Where to write the output.
    """
    result: tuple[Array, Array] = attend(
        PagedInputs(
            q,
            k_pages,
            v_pages,
            block_table,
            key_lengths,
            q_offsets=q_offsets,
            k_scale=k_scale,
            v_scale=v_scale,
            alibi_slopes=alibi_slopes,
            sinks=sinks,
            tree_mask=tree_mask,
            q_scale=q_scale,
        ),
        PagedOptions(causal, scale, window, softcap, batch_invariant),
        return_lse,
        out,
    )
    return result if return_lse else result[0]


def append_kv(
    k: Array,
    v: Array | None,
    k_pages: Array,
    v_pages: Array | None = None,
    *,
    slots: Array | None = None,
    key_lengths: Array | None = None,
    block_table: Array | None = None,
    offsets: Array | None = None,
    k_scale: Array | None = None,
    v_scale: Array | None = None,
    rotary_cos: Array | None = None,
    rotary_sin: Array | None = None,
    rotary_interleaved: bool = False,
    positions: Array | None = None,
    q: Array | None = None,
) -> Array | None:
    """Writes new keys and values into pages, in one kernel.

    Either `slots` or `key_lengths` says where they go. Packed rows have no first dimension in k,
    v, q, slots and positions. There is no gradient.

    Args:
        k: (sequences, tokens, kv_heads, dim).
        v: (sequences, tokens, kv_heads, value_dim). None, like v_pages, for latent attention, whose
            values are the first columns of its keys.
        k_pages: (pages, page_size, kv_heads, dim), of k's type or float8_e4m3fn.
        v_pages: (pages, page_size, kv_heads, value_dim), of k_pages' type.
        slots: (sequences, tokens) integers: page * page_size + offset. A negative one is skipped.
        key_lengths: (sequences) integers: how many keys each has so far. It is not advanced.
        block_table: With key_lengths, as in `paged_attention`.
        offsets: With key_lengths, (sequences + 1) integers that cut packed rows into sequences.
        k_scale: (kv_heads), for float8 pages: keys are divided by it, and saturate at 448.
        v_scale: The same for values.
        rotary_cos: (positions, pairs): rotates the first 2 * pairs components of k and q.
        rotary_sin: The sines of the same angles.
        rotary_interleaved: A pair is two neighbours (GPT-J), not components `pairs` apart (Llama).
        positions: (sequences, tokens) integers; by default they count on from key_lengths.
        q: (sequences, tokens, heads, dim), to be rotated too.

    Returns:
        The rotated q, or None if there is no q.
    """
    inputs = AppendInputs(
        k,
        v,
        k_pages,
        v_pages,
        slots,
        key_lengths,
        block_table,
        offsets,
        k_scale,
        v_scale,
        rotary_cos,
        rotary_sin,
        positions,
        q,
    )
    rotated: Array | None = append(inputs, rotary_interleaved)
    return rotated
