"""Runs calls on PyTorch tensors: the one place that meets autograd and torch.compile."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tilewise import _core
from tilewise._call import ArrayLibrary, Inputs, Options

if not hasattr(Tensor, "__dlpack_c_exchange_api__"):
    raise ImportError(f"tilewise needs PyTorch 2.11 or newer, but found {torch.__version__}")


def _empty(neighbour: Tensor, shape: Sequence[int], dtype: str | None) -> Tensor:
    if dtype is None:
        return neighbour.new_empty(shape)
    return neighbour.new_empty(shape, dtype=getattr(torch, dtype))


LIBRARY = ArrayLibrary(Tensor, Tensor.__dlpack_c_exchange_api__, _empty, torch.get_num_threads)


_Function = TypeVar("_Function", bound=Callable[..., Any])


def untraced(function: _Function) -> _Function:
    """Makes torch.compile run the function between two graphs."""
    return torch.compiler.disable(function)  # type: ignore[no-any-return, no-untyped-call]


def autocast(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Casts as an enclosing torch.autocast casts the operands of PyTorch's own attention."""
    device_type = "cuda" if q.is_cuda else "cpu"
    if not torch.is_autocast_enabled(device_type):
        return q, k, v
    dtype = torch.get_autocast_dtype(device_type)
    q, k, v = (
        x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x for x in (q, k, v)
    )
    return q, k, v


class _WithoutBackward(torch.autograd.Function):
    """Keeps results in the graph, so that asking for a gradient fails instead of giving zero."""

    @staticmethod
    def forward(ctx: Any, name: str, run: Callable[..., Any], *tensors: Any) -> Any:
        ctx.operation = name
        return run(*tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise NotImplementedError(
            f"tilewise.{ctx.operation} has no backward pass: this version computes the forward "
            "pass only. Detach its inputs, or train with another attention implementation."
        )


def _is_differentiated(tensors: tuple[Any, ...]) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and getattr(tensor, "requires_grad", False):
                return True
    # Forward-mode tangents do not show in requires_grad.
    return forward_ad._current_level >= 0


def _attention(inputs: Inputs, options: Options, wants_lse: bool) -> tuple[Any, Any]:
    if not _is_differentiated(inputs):
        return _core.attention(LIBRARY, inputs, options, wants_lse)

    def run(*tensors: Any) -> tuple[Any, Any]:
        return _core.attention(LIBRARY, Inputs(*tensors), options, wants_lse)

    out, lse = _WithoutBackward.apply("attention", run, *inputs)
    return out, lse


def _merge(arrays: tuple[Any, ...]) -> tuple[Any, Any]:
    if not _is_differentiated(arrays):
        return _core.merge(LIBRARY, arrays)

    def run(*tensors: Any) -> tuple[Any, Any]:
        return _core.merge(LIBRARY, tensors)

    out, lse = _WithoutBackward.apply("merge", run, *arrays)
    return out, lse


# The native module cannot be traced. Wrapping only when compiling spares others a slow import.
def attention(inputs: Inputs, options: Options, wants_lse: bool) -> tuple[Any, Any]:
    run = untraced(_attention) if torch.compiler.is_compiling() else _attention
    return run(inputs, options, wants_lse)


def merge(arrays: tuple[Any, ...]) -> tuple[Any, Any]:
    run = untraced(_merge) if torch.compiler.is_compiling() else _merge
    return run(arrays)
