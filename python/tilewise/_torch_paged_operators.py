"""Paged attention and append as PyTorch operators, for traced calls. They have no derivatives."""

from typing import Any

import torch
from torch import Tensor

from tilewise import _torch
from tilewise import _torch_operators as operators
from tilewise._call import AppendInputs, PagedInputs, PagedOptions


def attention(inputs: PagedInputs, options: PagedOptions, out: Tensor | None) -> _torch.Pair:
    causal, scale, window, softcap, batch_invariant, allow_tf32 = options
    scoring = operators.flatten_scoring(causal, scale, window, softcap)
    result, lse = _attention_operator(
        *inputs[:-1], *scoring, bool(batch_invariant), inputs.q_scale, allow_tf32
    )
    if out is None:
        return result, lse
    if out.shape != result.shape or out.dtype != result.dtype or out.device != result.device:
        raise ValueError(
            f"out must have dtype {result.dtype}, q's device, and q's shape with v_pages' last size"
        )
    return out.copy_(result), lse


def append(inputs: AppendInputs, interleaved: bool, queries_advance: bool) -> Tensor | None:
    q = _append_operator(*inputs, interleaved, queries_advance)
    return None if inputs.q is None else q


def _optional_tensors(names: tuple[str, ...]) -> str:
    return ", ".join(f"Tensor? {name}" for name in names)


def _check_devices(names: tuple[str, ...], arguments: tuple[Any, ...]) -> None:
    for name, tensor in zip(names, arguments, strict=False):
        operators.check_device(name, tensor, arguments[0])


def _unflatten(arguments: tuple[Any, ...]) -> tuple[PagedInputs, PagedOptions]:
    count = len(PagedInputs._fields) - 1
    causal, scale, left, right, softcap, batch_invariant, *given = arguments[count:]
    # PyTorch leaves off trailing defaults.
    q_scale, allow_tf32 = tuple(given) + (None, False)[len(given) :]
    options = PagedOptions(causal, scale, (left, right), softcap, batch_invariant, allow_tf32)
    return PagedInputs._make((*arguments[:count], q_scale)), options


def _attention(*arguments: Any) -> _torch.Pair:
    return _torch.paged_attention(*_unflatten(arguments), True, None)


def _new_attention(*arguments: Any) -> _torch.Pair:
    inputs, _ = _unflatten(arguments)
    _check_devices(PagedInputs._fields, inputs)
    out = _torch.new_rows(inputs.q, (*inputs.q.shape[:-1], inputs.v_pages.shape[-1]), False)
    return out, operators.new_lse(out)


def _append(*arguments: Any) -> Tensor:
    *tensors, interleaved, queries_advance = arguments
    inputs = AppendInputs(*tensors)
    q = _torch.append(inputs, interleaved, queries_advance)
    rotated: Tensor = inputs.k.new_empty(0) if q is None else q
    return rotated


def _new_append(*arguments: Any) -> Tensor:
    _check_devices(AppendInputs._fields, arguments)
    inputs = AppendInputs(*arguments[:-2])
    rotated: Tensor = inputs.k.new_empty(0 if inputs.q is None else inputs.q.shape)
    return rotated


_attention_operator = torch.library.custom_op(
    "tilewise::paged_attention",
    _attention,
    mutates_args=(),
    schema="(Tensor q, Tensor k_pages, Tensor v_pages, "
    f"{_optional_tensors(PagedInputs._fields[3:-1])}, {operators.SCORING}, bool batch_invariant, "
    "Tensor? q_scale=None, bool allow_tf32=False) -> (Tensor, Tensor)",
)
_attention_operator.register_fake(_new_attention)

# Gives the rotated queries, which are empty if none were given.
_append_operator = torch.library.custom_op(
    "tilewise::append_kv",
    _append,
    mutates_args=("k_pages", "v_pages"),
    schema="(Tensor k, Tensor? v, Tensor(a!) k_pages, Tensor(b!)? v_pages, "
    f"{_optional_tensors(AppendInputs._fields[4:])}, bool interleaved, bool queries_advance) "
    "-> Tensor",
)
_append_operator.register_fake(_new_append)
