"""A traced call as PyTorch operators, which can be compiled, exported and mapped over."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._library.custom_ops import CustomOpDef

from tilewise import _torch, _torch_vmap
from tilewise._flex import native
from tilewise._flex.native import OWN_TENSORS, Call, Settings
from tilewise._torch_operators import check_device, new_lse, new_state

_CALL = (
    "Tensor q, Tensor k, Tensor v, Tensor? listed_blocks, Tensor? full_blocks, Tensor[] captured, "
    "str score_tape, str mask_tape, float[] reals, SymInt[] integers, float? scale, "
    "int block_queries, int block_keys, bool heads_outermost, bool allow_tf32"
)
_CALL_LENGTH = _CALL.count(",") + 1


def flatten(call: Call) -> tuple[Any, ...]:
    return (*call[:-1], *call.settings)


def unflatten(arguments: Sequence[Any]) -> Call:
    settings = Settings._make(arguments[OWN_TENSORS + 1 : _CALL_LENGTH])
    return Call._make((*arguments[: OWN_TENSORS + 1], settings))


def _has_state(call: Call) -> bool:
    return call.q.dtype != torch.float8_e4m3fn


def _forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    call = unflatten(arguments)
    out, lse, state = native.forward(call, True, _has_state(call))
    return out, lse, state if _has_state(call) else new_lse(out, 0)


def _new_forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    call = unflatten(arguments)
    check_device("key", call.k, call.q)
    check_device("value", call.v, call.q)
    shape = (*call.q.shape[:-1], call.v.shape[-1])
    out = _torch.new_rows(call.q, shape, call.settings.heads_outermost)
    return out, new_lse(out), new_state(out, _has_state(call))


def _backward(*arguments: Any) -> list[Tensor]:
    wanted, out, state, d_out, d_lse = arguments[_CALL_LENGTH:]
    # The library refuses broadcast results of forward, and vmap makes them when samples share one.
    out, state = (x.contiguous() if 0 in x.stride() else x for x in (out, state))
    return native.backward(unflatten(arguments), wanted, out, state, d_out, d_lse)


def _new_backward(*arguments: Any) -> list[Tensor]:
    call, wanted = unflatten(arguments), arguments[_CALL_LENGTH]
    return [
        _torch.new_rows(tensor, tensor.shape, call.settings.heads_outermost and place < 3)
        for place, tensor in enumerate(call.tensors())
        if wanted[place]
    ]


def _define(
    name: str, schema: str, run: Callable[..., Any], allocate: Callable[..., Any]
) -> CustomOpDef:
    operator = torch.library.custom_op(f"tilewise::{name}", run, mutates_args=(), schema=schema)
    operator.register_fake(allocate)
    # Samples never share a call, because a user's function sees the place in the batch.
    operator.register_vmap(_torch_vmap.rule(operator, allocate, lambda *_: False))
    return operator


# Gives the output, the LSE and the state that backward reads.
forward = _define(
    "flex_attention", f"({_CALL}) -> (Tensor, Tensor, Tensor)", _forward, _new_forward
)
# `wanted` has an entry for each tensor of the call, and each true one gets a gradient.
backward = _define(
    "flex_attention_backward",
    f"({_CALL}, bool[] wanted, Tensor out, Tensor state, Tensor d_out, Tensor? d_lse) -> Tensor[]",
    _backward,
    _new_backward,
)
