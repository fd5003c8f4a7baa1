"""Splits a sequence among the ranks, and joins it again."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from tilewise._torch_runner import untraced
from tilewise.distributed._agreement import Terms, agree, terms_of
from tilewise.distributed._group import Group
from tilewise.distributed._zigzag import chunks_of


@untraced
def shard(x: Tensor, *, dim: int = 1, group: ProcessGroup | None = None) -> Tensor:
    """Copies this rank's tokens out of a whole sequence, with no communication.

    Of 2 * ranks equal chunks, rank r gets chunk r and then chunk r from the end, which makes causal
    work even. Gradients flow to those tokens.

    Args:
        x: Any tensor with a sequence dimension: tokens, positions, labels or activations.
        dim: That dimension. Its size must be a multiple of 2 * ranks.
        group: The ranks that share the sequence; all by default.
    """
    members = Group(group)
    dim = _checked_dim(x, dim)
    if x.shape[dim] % (2 * members.size):
        raise ValueError(
            f"x has {x.shape[dim]} tokens in dimension {dim}; expected a multiple of "
            f"{2 * members.size}, two chunks for each rank. Pad the sequence at its end"
        )
    return _own_tokens(x, dim, members)


@untraced
def unshard(x: Tensor, *, dim: int = 1, group: ProcessGroup | None = None) -> Tensor:
    """Undoes `shard`: every rank calls it with its shard, and gets the whole sequence.

    A shard's gradient is its own part of this rank's gradient of the whole. That suits a loss which
    every rank computes alike.

    Args:
        x: This rank's shard, of the same shape and type on every rank.
        dim: The sequence dimension.
        group: The ranks that share the sequence; all by default.
    """
    members = Group(group)

    def check() -> Terms:
        axis = _checked_dim(x, dim)
        if x.shape[axis] % 2:
            raise ValueError(
                f"x has {x.shape[axis]} tokens in dimension {axis}; a shard has an even number"
            )
        return {"the call": "unshard", "dim": axis} | terms_of("x", x, members)

    agree(members, x, check)
    with members.failing_together():
        whole: Tensor = _Unshard.apply(x, _checked_dim(x, dim), members)
    return whole


def _checked_dim(x: object, dim: int) -> int:
    if not isinstance(x, Tensor):
        raise TypeError(f"x is a {type(x).__name__}; it must be a torch.Tensor")
    if not hasattr(dim, "__index__"):
        raise TypeError(f"dim is a {type(dim).__name__}; it must be an integer")
    if not -x.ndim <= dim < x.ndim:
        raise ValueError(f"dim is {dim}, but x has shape {tuple(x.shape)}")
    return operator.index(dim) % x.ndim


def _own_tokens(whole: Tensor, dim: int, group: Group) -> Tensor:
    positions = [
        torch.arange(chunk.position, chunk.position + chunk.length, device=whole.device)
        for chunk in chunks_of(group.rank, group.size, whole.shape[dim] // group.size)
    ]
    return whole.index_select(dim, torch.cat(positions))


class _Unshard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, group: Group) -> Tensor:
        ctx.dim, ctx.group = dim, group
        whole = x.new_empty((*x.shape[:dim], group.size * x.shape[dim], *x.shape[dim + 1 :]))
        for rank, theirs in enumerate(group.gather(x)):
            for row, position, length in chunks_of(rank, group.size, x.shape[dim]):
                whole.narrow(dim, position, length).copy_(theirs.narrow(dim, row, length))
        return whole

    @staticmethod
    def backward(ctx: Any, d_whole: Tensor) -> tuple[Tensor, None, None]:
        return _own_tokens(d_whole, ctx.dim, ctx.group), None, None
