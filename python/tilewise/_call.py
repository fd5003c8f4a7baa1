"""What a call hands to the native module, which reads these tuples by position."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

Window = tuple[int | None, int | None]
BlockSize = int | tuple[int, int]

BLOCK_SIZE = 128
SEED_LIMIT = 2**63 - 1


class Inputs(NamedTuple):
    q: Any
    k: Any
    v: Any
    q_offsets: Any = None
    k_offsets: Any = None
    key_lengths: Any = None
    bias: Any = None
    mask: Any = None
    alibi_slopes: Any = None
    sinks: Any = None
    dropout_seed: Any = None
    q_scale: Any = None
    k_scale: Any = None
    v_scale: Any = None
    block_mask: Any = None
    full_blocks: Any = None


class Variant(NamedTuple):
    """As in <tilewise/variant.hpp>. A parameter is a name and a tensor, a float or an int."""

    score: str = ""
    score_gradient: str = ""
    visible: str = ""
    parameters: tuple[tuple[str, Any], ...] = ()


class Options(NamedTuple):
    causal: bool = False
    scale: float | None = None
    window: Window | None = None
    softcap: float | None = None
    dropout: float = 0.0
    top_left: bool = False
    # Lays out, dq, dk and dv out in memory as (batch, heads, sequence, dim); shapes are the same.
    heads_outermost: bool = False
    deterministic: bool = False
    quantize: bool = False
    allow_tf32: bool = False
    block_size: BlockSize = BLOCK_SIZE
    variant: Variant | None = None


class Gradients(NamedTuple):
    d_out: Any
    d_lse: Any
    dq: Any
    dk: Any
    dv: Any
    d_bias: Any
    d_alibi_slopes: Any
    d_sinks: Any
    d_parameters: tuple[tuple[str, Any], ...] = ()


class PagedInputs(NamedTuple):
    q: Any
    k_pages: Any
    v_pages: Any
    block_table: Any = None
    key_lengths: Any = None
    key_starts: Any = None
    q_offsets: Any = None
    k_scale: Any = None
    v_scale: Any = None
    alibi_slopes: Any = None
    sinks: Any = None
    tree_mask: Any = None
    shared_prefixes: Any = None
    q_scale: Any = None


class PagedOptions(NamedTuple):
    causal: bool = False
    scale: float | None = None
    window: Window | None = None
    softcap: float | None = None
    batch_invariant: bool = False
    allow_tf32: bool = False


class AppendInputs(NamedTuple):
    k: Any
    v: Any
    k_pages: Any
    v_pages: Any
    slots: Any = None
    key_lengths: Any = None
    block_table: Any = None
    offsets: Any = None
    k_scale: Any = None
    v_scale: Any = None
    rotary_cos: Any = None
    rotary_sin: Any = None
    positions: Any = None
    q: Any = None


class CacheOptions(NamedTuple):
    layers: int
    kv_heads: int
    head_dim: int
    value_dim: int
    page_size: int
    sample: Any  # of the pages' type, on their device
    window: int | None
    k_scale: Any
    v_scale: Any
    batch_invariant: bool
    latent: bool


class StepInputs(NamedTuple):
    q: Any
    k: Any
    v: Any
    rotary_cos: Any = None
    rotary_sin: Any = None
    positions: Any = None
    alibi_slopes: Any = None
    sinks: Any = None
    tree_mask: Any = None
    q_scale: Any = None


class ArrayLibrary(NamedTuple):
    array_type: type
    # DLPack's table of C functions; None for arrays that offer the buffer protocol.
    exchange_api: object
    # Allocates beside an array: (array, shape, name of the type or None for the array's own).
    empty: Callable[[Any, Sequence[int], str | None], Any]
    # 0 takes OpenMP's count.
    thread_count: Callable[[], int]
