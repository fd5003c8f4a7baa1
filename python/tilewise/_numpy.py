"""Runs calls on NumPy arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewise import _core
from tilewise._call import (
    SEED_LIMIT,
    AppendInputs,
    ArrayLibrary,
    Inputs,
    Options,
    PagedInputs,
    PagedOptions,
)


def _empty(neighbour: NDArray[Any], shape: Sequence[int], dtype: str | None) -> NDArray[Any]:
    return np.empty(shape, dtype or neighbour.dtype)


LIBRARY = ArrayLibrary(np.ndarray, None, _empty, lambda: 0)


def _addressable(array: Any) -> Any:
    """Copies only an array whose elements are byte-swapped or off their natural alignment."""
    if not isinstance(array, np.ndarray):
        return array
    if type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray):
        raise TypeError(
            "an argument is a numpy.ma.MaskedArray, whose mask would be ignored; "
            "pass plain arrays, and hide keys with the mask option"
        )
    if not (array.flags.aligned and array.dtype.isnative):
        return array.astype(array.dtype.newbyteorder("="))
    return array


def attention(inputs: Inputs, options: Options, wants_lse: bool) -> tuple[Any, Any]:
    inputs = Inputs(*map(_addressable, inputs))
    if options.dropout:
        inputs = inputs._replace(dropout_seed=np.random.randint(SEED_LIMIT, size=1, dtype=np.int64))
    return _core.attention(LIBRARY, inputs, options, wants_lse, False)[:2]


def merge(arrays: tuple[Any, ...]) -> tuple[Any, Any]:
    return _core.merge(LIBRARY, tuple(map(_addressable, arrays)))


def _check_writable(array: Any, name: str) -> None:
    if isinstance(array, np.ndarray) and not (
        array.flags.writeable and _addressable(array) is array
    ):
        raise ValueError(
            f"{name} is read-only, unaligned or byte-swapped; it must be writable in place"
        )


def paged_attention(
    inputs: PagedInputs, options: PagedOptions, wants_lse: bool, out: Any
) -> tuple[Any, Any]:
    _check_writable(out, "out")
    inputs = PagedInputs(*map(_addressable, inputs))
    return _core.paged_attention(LIBRARY, inputs, options, wants_lse, out)


def check_paged_attention(inputs: PagedInputs, options: PagedOptions) -> None:
    _core.check_paged_attention(LIBRARY, PagedInputs(*map(_addressable, inputs)), options)


def append(inputs: AppendInputs, interleaved: bool, queries_advance: bool) -> Any:
    _check_writable(inputs.k_pages, "k_pages")
    _check_writable(inputs.v_pages, "v_pages")
    inputs = AppendInputs(*map(_addressable, inputs))
    return _core.append(LIBRARY, inputs, interleaved, queries_advance)
