"""The native calls as PyTorch operators, which can be traced, exported and mapped over."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilewise import _torch, _torch_vmap
from tilewise._call import Inputs, Options

_INPUT_COUNT = len(Inputs._fields)
_CALL = (
    "Tensor q, Tensor k, Tensor v, Tensor? q_offsets, Tensor? k_offsets, Tensor? key_lengths, "
    "Tensor? bias, Tensor? mask, Tensor? alibi_slopes, Tensor? sinks, Tensor? dropout_seed, "
    "bool causal, float? scale, SymInt? window_left, SymInt? window_right, float? softcap, "
    "float dropout, bool top_left, bool heads_outermost, bool deterministic"
)
_WIDEST_WINDOW = 2**62


def flatten(inputs: Inputs, options: Options) -> tuple[Any, ...]:
    """A call as the arguments of an operator."""
    window = (None, None) if options.window is None else options.window
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise TypeError(
            f"window is {window!r}; it must be a pair (left, right), each an integer or None"
        )
    left, right = (None if side is None else min(side, _WIDEST_WINDOW) for side in window)
    return (*inputs, bool(options.causal), options.scale, left, right, *options[3:])


def unflatten(arguments: Sequence[Any]) -> tuple[Inputs, Options]:
    causal, scale, left, right, *rest = arguments[_INPUT_COUNT:]
    return Inputs(*arguments[:_INPUT_COUNT]), Options(causal, scale, (left, right), *rest)


def _define(
    name: str,
    schema: str,
    run: Callable[..., Any],
    allocate: Callable[..., Any],
    has_batch: Callable[..., bool],
) -> torch.library.CustomOpDef:
    operator = torch.library.custom_op(f"tilewise::{name}", run, mutates_args=(), schema=schema)
    operator.register_fake(allocate)
    operator.register_vmap(_torch_vmap.rule(operator, allocate, has_batch))
    return operator


def _new_lse(out: Tensor, *trailing: int) -> Tensor:
    if out.ndim not in (3, 4):
        raise ValueError(
            f"a tensor has shape {tuple(out.shape)}; expected (batch, sequence, heads, dim), "
            "or 3 dimensions when packed"
        )
    *batch, queries, heads, _ = out.shape
    dtype = torch.promote_types(out.dtype, torch.float32)
    return out.new_empty((*batch, heads, queries, *trailing), dtype=dtype)


def _attention(*call: Any) -> tuple[Tensor, Tensor, Tensor]:
    return _torch.attention(*unflatten(call), True, True)


def _new_attention(*call: Any) -> tuple[Tensor, Tensor, Tensor]:
    (q, _, v, *_), options = unflatten(call)
    out = _torch.new_rows(q, (*q.shape[:-1], v.shape[-1]), options.heads_outermost)
    return out, _new_lse(out), _new_lse(out, 2)


def _attention_backward(*arguments: Any) -> list[Tensor]:
    *call, wanted, out, state, d_out, d_lse = arguments
    gradients = _torch.attention_backward(*unflatten(call), wanted, out, state, d_out, d_lse)
    return [gradient for gradient in gradients if gradient is not None]


def _new_attention_backward(*arguments: Any) -> list[Tensor]:
    *call, wanted, _, _, _, _ = arguments
    gradients = _torch.new_gradients(*unflatten(call), wanted)
    return [gradient for gradient in gradients if gradient is not None]


def _call_has_batch(*call: Any) -> bool:
    # Dropout must not be folded either: a sample's place in the batch picks its mask.
    return all(tensor is None for tensor in call[3:_INPUT_COUNT]) and call[0].ndim == 4


def _part_has_batch(out: Tensor, *_: Tensor) -> bool:
    return out.ndim == 4


def _merge_backward(*tensors: Any) -> _torch.Pair:
    return _torch.merge_backward(tensors[:2], tensors[2:4], tensors[4:])


def _new_part(out: Tensor, *_: Tensor) -> _torch.Pair:
    return out.new_empty(out.shape), _new_lse(out)


attention = _define(
    "attention",
    f"({_CALL}) -> (Tensor, Tensor, Tensor)",
    _attention,
    _new_attention,
    _call_has_batch,
)
# `wanted` has an entry for each tensor of the call, and the result one for each that is true.
attention_backward = _define(
    "attention_backward",
    f"({_CALL}, bool[] wanted, Tensor out, Tensor state, Tensor d_out, Tensor? d_lse) -> Tensor[]",
    _attention_backward,
    _new_attention_backward,
    _call_has_batch,
)
merge = _define(
    "merge",
    "(Tensor[] parts) -> (Tensor, Tensor)",
    _torch.merge,
    lambda parts: _new_part(*parts),
    lambda parts: _part_has_batch(*parts),
)
merge_backward = _define(
    "merge_backward",
    "(Tensor part_out, Tensor part_lse, Tensor out, Tensor lse, Tensor d_out, Tensor d_lse) "
    "-> (Tensor, Tensor)",
    _merge_backward,
    _new_part,
    _part_has_batch,
)
