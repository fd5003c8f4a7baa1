"""Finds the module that serves an array, without importing a library the caller does not use."""

import sys
from typing import Any, Protocol

from tilewise._call import Inputs, Options


class Runner(Protocol):
    def attention(self, inputs: Inputs, options: Options, wants_lse: bool) -> tuple[Any, Any]: ...

    def merge(self, arrays: tuple[Any, ...]) -> tuple[Any, Any]: ...


_runners: dict[type, Runner] = {}


def runner_for(array: object, name: str) -> Runner:
    runner = _runners.get(type(array))
    if runner is None:
        runner = _runners[type(array)] = _load_runner(array, name)
    return runner


def _load_runner(array: object, name: str) -> Runner:
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    if torch is not None and isinstance(array, torch.Tensor):
        from tilewise import _torch_runner

        return _torch_runner
    if numpy is not None and isinstance(array, numpy.ndarray):
        from tilewise import _numpy

        return _numpy
    raise TypeError(
        f"{name} is a {type(array).__name__}; it must be a torch.Tensor or a numpy.ndarray"
    )
