"""Runs a step on PyTorch tensors. A step changes its cache, so torch.compile cannot trace it."""

from typing import Any

import torch
from torch import Tensor

from tilewise import _core, _torch
from tilewise._call import StepInputs
from tilewise._torch_runner import refuse_gradients, untraced


def attention(step: _core.PagedStep, layer: int, inputs: StepInputs, *options: Any) -> Any:
    if torch.compiler.is_compiling():
        return _untraced_attention(step, layer, inputs, *options)
    refuse_gradients(inputs)
    return step.attention(_torch.LIBRARY, layer, inputs, *options)


@untraced
def write(step: _core.PagedStep, layer: int, k: Tensor, v: Tensor) -> None:
    refuse_gradients(StepInputs(None, k, v))
    step.write(_torch.LIBRARY, layer, k, v)


_untraced_attention = untraced(attention)
