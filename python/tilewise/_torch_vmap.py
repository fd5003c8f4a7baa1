"""How torch.vmap runs an operator: as one larger batch, or else once for each sample."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

_Operator = Callable[..., Sequence[Tensor]]


def rule(
    operator: _Operator, allocate: _Operator, has_batch: Callable[..., bool]
) -> Callable[..., Any]:
    """`allocate` gives the operator's outputs unfilled. `has_batch` says, of one sample's
    arguments, whether every tensor among them and the outputs starts with the same batch."""

    def run(info: Any, axes: tuple[Any, ...], *arguments: Any) -> tuple[Any, Any]:
        count = info.batch_size
        stacks = _stacks(arguments, axes, count)

        def each(transform: Callable[[Tensor], Tensor]) -> Any:
            leaves, structure = tree_flatten(stacks)
            return tree_unflatten(
                [transform(x) if isinstance(x, Tensor) else x for x in leaves], structure
            )

        sample = each(lambda x: x.new_empty(()).expand(x.shape[1:]))
        if count == 0:
            outputs = [x.new_empty((0, *x.shape)) for x in allocate(*sample)]
        elif has_batch(*sample):
            joint = operator(*each(lambda x: x.flatten(0, 1)))
            outputs = [torch.unflatten(x, 0, (count, x.shape[0] // count)) for x in joint]
        else:
            samples = [operator(*each(itemgetter(index))) for index in range(count)]
            outputs = [torch.stack(column) for column in zip(*samples, strict=True)]
        return tuple(outputs), (0,) * len(outputs)

    return run


def _stacks(argument: Any, axis: Any, count: int) -> Any:
    """Gives every tensor the mapped dimension as its first."""
    if isinstance(argument, Tensor):
        return (
            argument.expand(count, *argument.shape) if axis is None else argument.movedim(axis, 0)
        )
    if isinstance(argument, (tuple, list)) and axis is not None:
        return [_stacks(*pair, count) for pair in zip(argument, axis, strict=True)]
    return argument
