"""Runs calls on NumPy arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewise import _core
from tilewise._call import SEED_LIMIT, ArrayLibrary, Inputs, Options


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
