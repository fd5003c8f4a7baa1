"""Runs a step on PyTorch tensors. A step changes its cache, so torch.compile cannot trace it."""

from typing import Any

import torch
from torch import Tensor

from tilewise import _core, _torch
from tilewise._call import PagedOptions, StepInputs
from tilewise._torch_runner import allows_tf32, refuse_gradients, untraced


def attention(
    step: _core.PagedStep, layer: int, inputs: StepInputs, scoring: PagedOptions, *options: Any
) -> Any:
    if torch.compiler.is_compiling():
        return _untraced_attention(step, layer, inputs, scoring, *options)
    refuse_gradients(inputs)
    if allows_tf32(inputs.q):
        scoring = scoring._replace(allow_tf32=True)
    return step.attention(_torch.LIBRARY, layer, inputs, scoring, *options)


@untraced
def write(step: _core.PagedStep, layer: int, k: Tensor, v: Tensor | None) -> None:
    refuse_gradients(StepInputs(None, k, v))
    step.write(_torch.LIBRARY, layer, k, v)


_untraced_attention = untraced(attention)
