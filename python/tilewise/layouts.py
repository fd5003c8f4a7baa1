"""Ready-made values for `tilewise.attention`'s `block_mask`.

Each is boolean, (1, 1, blocks, blocks), for `length` queries and as many keys. Sizes are in tokens,
and `block_size` must be the one given to `attention`. A block is seen whole or not at all; add
`causal=True` to the call for the causal form of a pattern.

The result is a NumPy array, or with `like=` a PyTorch tensor, a tensor on that one's device.
"""

import operator as _operator
import sys as _sys
import typing as _typing
from collections.abc import Iterable as _Iterable
from itertools import accumulate as _accumulate

from tilewise._call import BLOCK_SIZE as _BLOCK_SIZE

__all__ = ["butterfly", "documents", "local", "strided"]

_Array = _typing.Any
_BLOCK_MULTIPLE = 16


def local(
    length: int,
    window: int,
    *,
    global_tokens: int = 0,
    block_size: int = _BLOCK_SIZE,
    like: _Array = None,
) -> _Array:
    """The fewest blocks in which each query sees `window` keys on either side of its own, and the
    first `global_tokens` tokens see and are seen by all."""
    rows, columns = _grid(length, block_size)
    reach = _blocks("window", window, block_size)
    first = _blocks("global_tokens", global_tokens, block_size)
    return _finish((abs(rows - columns) <= reach) | (rows < first) | (columns < first), like)


def strided(
    length: int, stride: int, *, block_size: int = _BLOCK_SIZE, like: _Array = None
) -> _Array:
    """The Sparse Transformer's pattern: a block sees those within `stride` tokens of it, and those
    a multiple of `stride` away. `stride` is a multiple of `block_size`."""
    rows, columns = _grid(length, block_size)
    if _count("stride", stride) == 0 or stride % block_size:
        raise ValueError(
            f"stride is {stride}; expected a positive multiple of block_size, {block_size}"
        )
    distance, step = abs(rows - columns), stride // block_size
    return _finish((distance <= step) | (distance % step == 0), like)


def butterfly(length: int, *, block_size: int = _BLOCK_SIZE, like: _Array = None) -> _Array:
    """A block sees itself and the blocks whose numbers differ from its own in one bit."""
    rows, columns = _grid(length, block_size)
    differing = rows ^ columns
    return _finish(differing & (differing - 1) == 0, like)


def documents(
    lengths: _Iterable[int], *, block_size: int = _BLOCK_SIZE, like: _Array = None
) -> _Array:
    """Documents of these lengths lie end to end, and each sees only itself. No block may hold
    tokens of two documents."""
    ends = [0, *_accumulate(_count("a document's length", length) for length in lengths)]
    total = ends[-1]
    rows, _ = _grid(total, block_size)
    for end in ends:
        if end % block_size and end != total:
            raise ValueError(
                f"a document ends at token {end}, inside a block of {block_size}. For any lengths, "
                "use tilewise.attention's q_offsets and k_offsets, or tilewise.flex_attention."
            )
    owners = (rows * block_size >= ends).sum(axis=1, keepdims=True)
    return _finish(owners == owners.T, like)


def _count(name: str, value: _typing.Any) -> int:
    try:
        count = _operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}; it must be an integer") from None
    if count < 0:
        raise ValueError(f"{name} is {count}; it must not be negative")
    return count


def _blocks(name: str, tokens: int, block_size: int) -> int:
    return -(-_count(name, tokens) // block_size)


def _grid(length: int, block_size: int) -> tuple[_Array, _Array]:
    """The blocks' numbers as a column and as a row."""
    import numpy  # only now, so that `import tilewise` stays quick

    if _count("block_size", block_size) == 0 or block_size % _BLOCK_MULTIPLE:
        raise ValueError(
            f"block_size is {block_size}; expected a positive multiple of {_BLOCK_MULTIPLE}"
        )
    numbers = numpy.arange(_blocks("length", length, block_size))
    return numbers[:, None], numbers[None, :]


def _finish(blocks: _Array, like: _Array) -> _Array:
    blocks = blocks[None, None]
    if like is None or isinstance(like, type(blocks)):
        return blocks
    torch = _sys.modules.get("torch")
    if torch is None or not isinstance(like, torch.Tensor):
        raise TypeError(
            f"like is a {type(like).__name__}; it must be a torch.Tensor or a numpy.ndarray"
        )
    return torch.from_numpy(blocks).to(like.device)
