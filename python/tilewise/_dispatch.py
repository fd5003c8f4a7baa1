"""Finds the module that serves an array, without importing a library the caller does not use."""

import sys
from typing import Any, Protocol

from tilewise._call import AppendInputs, Inputs, Options, PagedInputs, PagedOptions


class Runner(Protocol):
    def attention(self, inputs: Inputs, options: Options, wants_lse: bool) -> tuple[Any, Any]: ...

    def merge(self, arrays: tuple[Any, ...]) -> tuple[Any, Any]: ...

    def paged_attention(
        self, inputs: PagedInputs, options: PagedOptions, wants_lse: bool, out: Any
    ) -> tuple[Any, Any]: ...

    def check_paged_attention(self, inputs: PagedInputs, options: PagedOptions) -> None: ...

    def append(self, inputs: AppendInputs, interleaved: bool, queries_advance: bool) -> Any: ...


# Nothing is cached: torch.compile would compile its first caller again once the cache had changed.
def runner_for(array: object, name: str) -> Runner:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(array, torch.Tensor):
        import tilewise._torch_runner

        return tilewise._torch_runner
    numpy = sys.modules.get("numpy")
    if numpy is not None and isinstance(array, numpy.ndarray):
        import tilewise._numpy

        return tilewise._numpy
    raise TypeError(
        f"{name} is a {type(array).__name__}; it must be a torch.Tensor or a numpy.ndarray"
    )
