"""Finds a score_mod that only adds a dense bias, which the kernels can load a tile ahead."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_TAPE = re.compile(r"Real read tensor(\d+) ([^;]+);Real add (?:score v0|v0 score);Real return v1")
_COORDINATES = ("batch", "head", "query", "key")


class DenseBias(NamedTuple):
    #: The part of the captured tensor which is read.
    slices: tuple[slice, ...]
    #: That part, as (batch, heads, queries, keys).
    view: Tensor

    def whole_gradient(self, gradient: Tensor, tensor: Tensor) -> Tensor:
        if gradient.numel() == tensor.numel():
            return gradient.view(tensor.shape)
        whole = tensor.new_zeros(tensor.shape)
        whole[self.slices] = gradient.view(whole[self.slices].shape)
        return whole


def find(score_tape: str, captured: Sequence[Tensor], q: Tensor, k: Tensor) -> DenseBias | None:
    if not (match := _TAPE.fullmatch(score_tape)):
        return None
    tensor = captured[int(match[1])]
    counts = dict(zip(_COORDINATES, (q.shape[0], q.shape[2], q.shape[1], k.shape[1]), strict=True))
    axes = list(zip(match[2].split(), tensor.shape, strict=True))
    # Whatever indexes a dimension of one element is clamped to it.
    names = [index for index, size in axes if size > 1]
    if (
        tensor.layout != torch.strided
        or names != [name for name in _COORDINATES if name in names]
        or names[-2:] != ["query", "key"]
        or any(1 < size < counts.get(index, 0) for index, size in axes)
    ):
        return None
    slices = tuple(slice(counts[index] if size > 1 else 1) for index, size in axes)
    view = tensor[slices].view([counts[name] if name in names else 1 for name in _COORDINATES])
    return DenseBias(slices, view)
