"""Hands a traced call to the native module."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewise import _torch
from tilewise._call import Inputs, Options, Variant
from tilewise._flex import source


class Settings(NamedTuple):
    """All of a call but its tensors."""

    score_tape: str
    mask_tape: str
    reals: Sequence[float]
    integers: Sequence[int]
    scale: float | None
    block_queries: int
    block_keys: int
    heads_outermost: bool
    allow_tf32: bool


class Call(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    listed_blocks: Tensor | None
    full_blocks: Tensor | None
    captured: Sequence[Tensor]
    settings: Settings

    def tensors(self) -> tuple[Any, ...]:
        return (*self[:OWN_TENSORS], *self.captured)


OWN_TENSORS = Call._fields.index("captured")


def call_of(tensors: Sequence[Any], settings: Settings) -> Call:
    """The reverse of `Call.tensors`."""
    return Call._make((*tensors[:OWN_TENSORS], list(tensors[OWN_TENSORS:]), settings))


def forward(call: Call, wants_lse: bool, wants_state: bool) -> tuple[Any, Any, Any]:
    return _torch.attention(*_inputs_and_options(call), wants_lse, wants_state)


def has_gradient(call: Call) -> list[bool]:
    """For each of the call's tensors, whether the results have a derivative by it."""
    reached = source.derivative(call.settings.score_tape).tensors
    captured = [f"tensor{place}" in reached for place in range(len(call.captured))]
    return [True, True, True, False, False, *captured]


def backward(
    call: Call,
    wanted: Sequence[bool],
    out: Tensor,
    state: Tensor,
    d_out: Tensor,
    d_lse: Tensor | None,
) -> list[Tensor]:
    """The gradients of those of the call's tensors that are wanted."""
    shared = source.derivative(call.settings.score_tape).shared_tensors
    sums, dtypes = [], []
    for place, tensor in enumerate(call.captured):
        if wanted[OWN_TENSORS + place]:
            name = f"tensor{place}"
            # Atomic sums of millions of terms would lose too much in float32.
            is_wide = name in shared or call.q.dtype == torch.float64
            dtype = torch.float64 if is_wide else torch.float32
            sums.append((name, tensor.new_empty(tensor.shape, dtype=dtype)))
            dtypes.append(tensor.dtype)
    inputs, options = _inputs_and_options(call)
    wanted_inputs = [*wanted[:3], *[False] * (len(inputs) - 3)]
    d = _torch.attention_backward(
        inputs, options, wanted_inputs, out, state, d_out, d_lse, tuple(sums)
    )
    return [
        *(gradient for gradient in d[:3] if gradient is not None),
        *(total.to(dtype) for (_, total), dtype in zip(sums, dtypes, strict=True)),
    ]


def _inputs_and_options(call: Call) -> tuple[Inputs, Options]:
    settings = call.settings
    variant = _variant(call)
    full_blocks = call.full_blocks if settings.mask_tape else None
    return (
        Inputs(call.q, call.k, call.v, block_mask=call.listed_blocks, full_blocks=full_blocks),
        Options(
            scale=settings.scale,
            heads_outermost=settings.heads_outermost,
            allow_tf32=settings.allow_tf32,
            block_size=(settings.block_queries, settings.block_keys),
            variant=variant,
        ),
    )


def _variant(call: Call) -> Variant | None:
    score_tape, mask_tape, reals, integers, *_ = call.settings
    if not (score_tape or mask_tape):
        return None
    groups: dict[str, Sequence[Any]] = {"tensor": call.captured, "real": reals, "integer": integers}
    return Variant(
        source.body(score_tape),
        source.derivative(score_tape).body,
        source.body(mask_tape),
        tuple(
            (f"{prefix}{place}", value)
            for prefix, values in groups.items()
            for place, value in enumerate(values)
        ),
    )
