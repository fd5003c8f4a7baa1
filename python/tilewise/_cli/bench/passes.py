"""Makes the forward or the backward pass, as a call to time, out of a contender's forward call."""

from collections.abc import Callable
from dataclasses import replace

import torch

from .case import Case
from .contenders import Contender
from .inputs import Inputs

#: Returns the output alone, or dQ, dK and dV.
Pass = Callable[[], tuple[torch.Tensor, ...]]


def with_fixed_mask(forward: Callable[[], torch.Tensor]) -> torch.Tensor:
    """Runs it with the same dropout mask each time."""
    torch.manual_seed(0)
    return forward()


class Passes:
    def __init__(self, contender: Contender, case: Case, inputs: Inputs) -> None:
        self._case = case
        self._d_out = inputs.d_out
        self._leaves = [x.detach().requires_grad_(case.backward) for x in inputs.qkv]
        q, k, v = self._leaves
        self.forward = contender.prepare(case, replace(inputs, q=q, k=k, v=v))

    def whole(self) -> tuple[torch.Tensor, ...]:
        """The forward pass, and after it the backward pass if the case has one."""
        out = self.forward()
        if not self._case.backward:
            return (out,)
        return (out, *torch.autograd.grad(out, self._leaves, self._d_out))

    def timed(self) -> Pass:
        """Autograd works on the forward's stream, so call this on the one to be captured."""
        if not self._case.backward:
            return self.whole
        out = with_fixed_mask(self.forward)
        return lambda: torch.autograd.grad(out, self._leaves, self._d_out, retain_graph=True)
