"""Hands a traced call to the native module."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewise import _torch
from tilewise._call import Inputs, Options, Variant
from tilewise._flex import dense_bias, source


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
    return _torch.attention(*_inputs_and_options(call, _bias_of(call)), wants_lse, wants_state)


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
    bias = _bias_of(call)
    inputs, options = _inputs_and_options(call, bias)
    places = [place for place in range(len(call.captured)) if wanted[OWN_TENSORS + place]]
    # With a bias, no other captured tensor has a derivative.
    sums = {} if bias else {f"tensor{place}": _new_sums(call, place) for place in places}
    wanted_inputs = Inputs._make([*wanted[:3], *[False] * (len(inputs) - 3)])
    wanted_inputs = wanted_inputs._replace(bias=bool(bias and places))
    d = _torch.attention_backward(
        inputs, options, wanted_inputs, out, state, d_out, d_lse, tuple(sums.items())
    )
    tensors = [call.captured[place] for place in places]
    if bias:
        captured = [bias.whole_gradient(d.bias, tensor) for tensor in tensors]
    else:
        captured = [total.to(x.dtype) for total, x in zip(sums.values(), tensors, strict=True)]
    return [*(gradient for gradient in d[:3] if gradient is not None), *captured]


def _new_sums(call: Call, place: int) -> Tensor:
    # Atomic sums of millions of terms would lose too much in float32.
    is_shared = f"tensor{place}" in source.derivative(call.settings.score_tape).shared_tensors
    dtype = torch.float64 if is_shared or call.q.dtype == torch.float64 else torch.float32
    return call.q.new_empty(call.captured[place].shape, dtype=dtype)


def _bias_of(call: Call) -> dense_bias.DenseBias | None:
    return dense_bias.find(call.settings.score_tape, call.captured, call.q, call.k)


def _inputs_and_options(call: Call, bias: dense_bias.DenseBias | None) -> tuple[Inputs, Options]:
    settings = call.settings
    return (
        Inputs(
            call.q,
            call.k,
            call.v,
            bias=bias.view if bias else None,
            block_mask=call.listed_blocks,
            full_blocks=call.full_blocks if settings.mask_tape else None,
        ),
        Options(
            scale=settings.scale,
            heads_outermost=settings.heads_outermost,
            allow_tf32=settings.allow_tf32,
            block_size=(settings.block_queries, settings.block_keys),
            variant=_variant(call, "" if bias else settings.score_tape),
        ),
    )


def _variant(call: Call, score_tape: str) -> Variant | None:
    _, mask_tape, reals, integers, *_ = call.settings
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
