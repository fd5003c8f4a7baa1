"""What a call hands to the native module, which reads these tuples by position."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

Window = tuple[int | None, int | None]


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


class Options(NamedTuple):
    causal: bool = False
    scale: float | None = None
    window: Window | None = None
    softcap: float | None = None
    top_left: bool = False
    # Lays the output out in memory as (batch, heads, queries, value_dim); its shape is the same.
    heads_outermost: bool = False


def refuse_dropout(name: str, probability: float) -> None:
    if probability != 0:
        raise NotImplementedError(
            f"{name} is {probability}, but tilewise has no dropout; only 0 is accepted "
            "(a model in evaluation mode passes 0)"
        )


class ArrayLibrary(NamedTuple):
    array_type: type
    # DLPack's table of C functions; None for arrays that offer the buffer protocol.
    exchange_api: object
    # Allocates beside an array: (array, shape, name of the type or None for the array's own).
    empty: Callable[[Any, Sequence[int], str | None], Any]
    # 0 takes OpenMP's count.
    thread_count: Callable[[], int]
