"""Hands PyTorch tensors to the native module. Nothing here can be traced or differentiated."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilewise import _core
from tilewise._call import (
    AppendInputs,
    ArrayLibrary,
    Gradients,
    Inputs,
    Options,
    PagedInputs,
    PagedOptions,
)

if not hasattr(Tensor, "__dlpack_c_exchange_api__"):
    raise ImportError(f"tilewise needs PyTorch 2.11 or newer, but found {torch.__version__}")

Pair = tuple[Tensor, Tensor]


def _empty(neighbour: Tensor, shape: Sequence[int], dtype: str | None) -> Tensor:
    if dtype is None:
        return neighbour.new_empty(shape)
    return neighbour.new_empty(shape, dtype=getattr(torch, dtype))


LIBRARY = ArrayLibrary(Tensor, Tensor.__dlpack_c_exchange_api__, _empty, torch.get_num_threads)


def attention(
    inputs: Inputs, options: Options, wants_lse: bool, wants_state: bool
) -> tuple[Any, Any, Any]:
    return _core.attention(LIBRARY, inputs, options, wants_lse, wants_state)


def new_rows(neighbour: Tensor, shape: Sequence[int], heads_outermost: bool) -> Tensor:
    """A result of (batch, sequence, heads, dim), laid out as `Options.heads_outermost` says."""
    dtype = "bfloat16" if neighbour.dtype == torch.float8_e4m3fn else None
    allocate: Callable[..., Tensor] = LIBRARY.empty
    if not heads_outermost:
        return allocate(neighbour, shape, dtype)
    return allocate(neighbour, (shape[0], shape[2], shape[1], shape[3]), dtype).transpose(1, 2)


def new_gradients(inputs: Inputs, options: Options, wanted: Sequence[bool]) -> Inputs:
    """Allocates a gradient for each field of `inputs` that is wanted."""
    return Inputs._make(
        new_rows(tensor, tensor.shape, options.heads_outermost and index < 3) if is_wanted else None
        for index, (tensor, is_wanted) in enumerate(zip(inputs, wanted, strict=True))
    )


def attention_backward(
    inputs: Inputs,
    options: Options,
    wanted: Sequence[bool],
    out: Tensor,
    state: Tensor,
    d_out: Tensor,
    d_lse: Tensor | None,
    d_parameters: tuple[tuple[str, Tensor], ...] = (),
) -> Inputs:
    if d_out.is_cuda and d_out.stride(-1) != 1:  # the copy costs less than the slower loader
        d_out = d_out.contiguous()
    d = new_gradients(inputs, options, wanted)
    gradients = Gradients(
        d_out, d_lse, d.q, d.k, d.v, d.bias, d.alibi_slopes, d.sinks, d_parameters
    )
    deterministic = bool(options.deterministic) or torch.are_deterministic_algorithms_enabled()
    _core.attention_backward(LIBRARY, inputs, options, out, state, gradients, deterministic)
    return d


def dtype_for_some_keys(q: Tensor) -> torch.dtype:
    """The type in which to run backward over only some of the keys that made the output.

    For a peaked row, the CPU's FP32 backward sums dO . O again from the keys of its call, and so
    needs them all. Without that sum, FP32 would be too coarse for such a row.
    """
    return torch.float64 if q.is_cpu and q.dtype is torch.float32 else q.dtype


def merge(arrays: Sequence[Tensor]) -> Pair:
    return _core.merge(LIBRARY, tuple(arrays))


def merge_backward(part: Pair, result: Pair, d_result: Pair) -> Pair:
    return _core.merge_backward(LIBRARY, part, result, d_result)


def paged_attention(
    inputs: PagedInputs, options: PagedOptions, wants_lse: bool, out: Tensor | None
) -> tuple[Any, Any]:
    result = _core.paged_attention(LIBRARY, inputs, options, wants_lse, out)
    if out is not None:
        torch.autograd.graph.increment_version(out)
    return result


def check_paged_attention(inputs: PagedInputs, options: PagedOptions) -> None:
    _core.check_paged_attention(LIBRARY, inputs, options)


def append(inputs: AppendInputs, interleaved: bool, queries_advance: bool) -> Any:
    q = _core.append(LIBRARY, inputs, interleaved, queries_advance)
    # Autograd then notices if it had saved what was overwritten.
    written = inputs.k_pages if inputs.v_pages is None else (inputs.k_pages, inputs.v_pages)
    torch.autograd.graph.increment_version(written)
    return q


def matmuls_allow_tf32() -> bool:
    # The older settings show here too, while reading allow_tf32 fails once this one has been set.
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")
