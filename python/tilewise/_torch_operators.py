"""The native calls as PyTorch operators, which can be traced, exported and mapped over."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import index
from typing import Any

import torch
from torch import Tensor
from torch._library.custom_ops import CustomOpDef

from tilewise import _torch, _torch_vmap
from tilewise._call import BLOCK_SIZE, Inputs, Options

DIFFERENTIABLE = ("q", "k", "v", "bias", "alibi_slopes", "sinks")
SCORING = "bool causal, float? scale, SymInt? window_left, SymInt? window_right, float? softcap"
_CALL = (
    "Tensor q, Tensor k, Tensor v, Tensor? q_offsets, Tensor? k_offsets, Tensor? key_lengths, "
    "Tensor? bias, Tensor? mask, Tensor? alibi_slopes, Tensor? sinks, Tensor? dropout_seed, "
    f"{SCORING}, float dropout, bool top_left, bool heads_outermost, bool deterministic"
)
_CALL_TENSORS = _CALL.count("Tensor")
_CALL_LENGTH = _CALL.count(",") + 1
# Saved programs may lack these, so they come last. PyTorch leaves off trailing defaults.
_DEFAULTED = (
    "Tensor? q_scale=None, Tensor? k_scale=None, Tensor? v_scale=None, "
    "bool quantize=False, bool allow_tf32=False, Tensor? block_mask=None, "
    f"int block_queries={BLOCK_SIZE}, int block_keys={BLOCK_SIZE}, bool guard_bits=False"
)
_DEFAULTS = (None, None, None, False, False, None, BLOCK_SIZE, BLOCK_SIZE, False)
_WIDEST_WINDOW = 2**62


def flatten(inputs: Inputs, options: Options, *own: Any) -> tuple[Any, ...]:
    """A call as the arguments of an operator, which has some of its `own`."""
    causal, scale, window, softcap, dropout, *flags, quantize, allow_tf32, block_size, _ = options
    return (
        *inputs[:_CALL_TENSORS],
        *flatten_scoring(causal, scale, window, softcap),
        _number(dropout, "dropout", "a number"),
        *flags,
        *own,
        *(inputs.q_scale, inputs.k_scale, inputs.v_scale),
        bool(quantize),
        allow_tf32,
        inputs.block_mask,
        *_block_sides(block_size),
        True,
    )


def flatten_scoring(causal: Any, scale: Any, window: Any, softcap: Any) -> tuple[Any, ...]:
    """The arguments that `SCORING` declares."""
    return (
        bool(causal),
        None if scale is None else _number(scale, "scale", "a number or None"),
        *_window_sides(window),
        None if softcap is None else _number(softcap, "softcap", "a number or None"),
    )


def _number(value: Any, name: str, accepted: str) -> Any:
    """Refuses what an eager call refuses: the schema would read a tensor and lose its gradient."""
    if isinstance(value, (float, int, torch.SymFloat, torch.SymInt)):
        return value
    # Under torch.jit.trace, a number worked out from a shape is a tensor.
    if isinstance(value, Tensor) and (value.requires_grad or not torch._C._is_tracing()):
        raise TypeError(f"{name} is a tensor; it must be {accepted}")
    if not isinstance(value, (str, bytes)):  # which float() would parse
        try:
            return float(value)
        except TypeError:
            pass
    raise TypeError(f"{name} is a {type(value).__name__}; it must be {accepted}")


def _window_sides(window: Any) -> tuple[Any, Any]:
    if window is None:
        return None, None
    if isinstance(window, (tuple, list)) and len(window) == 2:
        try:
            return _window_side(window[0]), _window_side(window[1])
        except TypeError:
            pass
    raise TypeError(
        f"window is {window!r}; it must be a pair (left, right), each an integer or None"
    )


def _window_side(side: Any) -> Any:
    if side is None:
        return None
    if not isinstance(side, (int, torch.SymInt)):
        side = index(side)
    return max(min(side, _WIDEST_WINDOW), -_WIDEST_WINDOW)


def _block_sides(size: Any) -> tuple[int, int]:
    try:
        queries, keys = size if isinstance(size, (tuple, list)) else (size, size)
        return index(queries), index(keys)
    except (TypeError, ValueError):
        raise TypeError(
            f"block_size is {size!r}; it must be an integer or a pair (queries, keys)"
        ) from None


def _defaulted(arguments: Sequence[Any], own_count: int) -> tuple[Any, ...]:
    given = arguments[_CALL_LENGTH + own_count :]
    return tuple(given) + _DEFAULTS[len(given) :]


def unflatten(arguments: Sequence[Any], own_count: int) -> tuple[Inputs, Options, Sequence[Any]]:
    causal, scale, left, right, *rest = arguments[_CALL_TENSORS:_CALL_LENGTH]
    *scales, quantize, tf32, block_mask, queries, keys, _ = _defaulted(arguments, own_count)
    return (
        Inputs._make((*arguments[:_CALL_TENSORS], *scales, block_mask, None)),
        Options._make((causal, scale, (left, right), *rest, quantize, tf32, (queries, keys), None)),
        arguments[_CALL_LENGTH : _CALL_LENGTH + own_count],
    )


def _define(
    name: str,
    schema: str,
    run: Callable[..., Any],
    allocate: Callable[..., Any],
    has_batch: Callable[..., bool],
) -> CustomOpDef:
    operator = torch.library.custom_op(f"tilewise::{name}", run, mutates_args=(), schema=schema)
    operator.register_fake(allocate)
    operator.register_vmap(_torch_vmap.rule(operator, allocate, has_batch))
    return operator


def new_lse(out: Tensor, *trailing: int) -> Tensor:
    if out.ndim not in (3, 4):
        raise ValueError(
            f"a tensor has shape {tuple(out.shape)}; expected (batch, sequence, heads, dim), "
            "or 3 dimensions when packed"
        )
    *batch, queries, heads, _ = out.shape
    dtype = torch.promote_types(out.dtype, torch.float32)
    return out.new_empty((*batch, heads, queries, *trailing), dtype=dtype)


def new_state(out: Tensor, is_kept: bool) -> Tensor:
    """As wide as the library's `state_columns`, which cannot be given a symbolic size."""
    guard_words = (out.shape[-1] + 15) // 16 * 4 if out.element_size() == 2 else 0
    return new_lse(out, 2 + guard_words if is_kept else 0)


def _as_traced(state: Tensor, arguments: Sequence[Any]) -> Tensor:
    """A graph that was saved or cached without `guard_bits` expects a state of two columns."""
    if _defaulted(arguments, 1)[-1]:
        return state
    return state[..., :2].clone(memory_format=torch.contiguous_format)


def _attention(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    inputs, options, (keeps_state,) = unflatten(arguments, 1)
    out, lse, state = _torch.attention(inputs, options, True, keeps_state)
    return out, lse, _as_traced(state, arguments) if keeps_state else new_lse(out, 0)


def check_device(name: str, tensor: Tensor | None, first: Tensor) -> None:
    # One meta tensor sends a whole call to the allocating function, past the library's checks.
    if tensor is not None and tensor.device != first.device:
        raise ValueError(f"{name} is on device {tensor.device}; expected {first.device}")


def _new_attention(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    inputs, options, (keeps_state,) = unflatten(arguments, 1)
    q, v = inputs.q, inputs.v
    for name, tensor in zip(Inputs._fields, inputs, strict=True):
        check_device(name, tensor, q)
    out = _torch.new_rows(q, (*q.shape[:-1], v.shape[-1]), options.heads_outermost)
    return out, new_lse(out), _as_traced(new_state(out, keeps_state), arguments)


def _as_results(d: Inputs, q: Tensor) -> tuple[Tensor, ...]:
    # A list would not do: autograd's own vmap (is_grads_batched) takes a fixed number of tensors.
    gradients = (getattr(d, name) for name in DIFFERENTIABLE)
    return tuple(q.new_empty(0) if gradient is None else gradient for gradient in gradients)


def _attention_backward(*arguments: Any) -> tuple[Tensor, ...]:
    inputs, options, (wanted, out, state, d_out, d_lse) = unflatten(arguments, 5)
    # The library refuses broadcast results of forward, and vmap makes them when samples share one.
    out, state = (x.contiguous() if 0 in x.stride() else x for x in (out, state))
    gradients = _torch.attention_backward(inputs, options, wanted, out, state, d_out, d_lse)
    return _as_results(gradients, inputs.q)


def _new_attention_backward(*arguments: Any) -> tuple[Tensor, ...]:
    inputs, options, (wanted, *_) = unflatten(arguments, 5)
    return _as_results(_torch.new_gradients(inputs, options, wanted), inputs.q)


def _call_has_batch(own_count: int, *arguments: Any) -> bool:
    inputs = unflatten(arguments, own_count)[0]
    # Dropout must not be folded either: a sample's place in the batch picks its mask.
    return all(tensor is None for tensor in inputs[3:]) and inputs.q.ndim == 4


def _part_has_batch(out: Tensor, *_: Tensor) -> bool:
    return out.ndim == 4


def _merge_backward(*tensors: Any) -> _torch.Pair:
    return _torch.merge_backward(tensors[:2], tensors[2:4], tensors[4:])


def _new_part(out: Tensor, *_: Tensor) -> _torch.Pair:
    return out.new_empty(out.shape), new_lse(out)


def _new_merge(parts: Sequence[Tensor]) -> _torch.Pair:
    for place, tensor in enumerate(parts):
        check_device(f"part {place // 2}'s {'lse' if place % 2 else 'out'}", tensor, parts[0])
    return _new_part(*parts)


# Gives the output, the LSE and the state that backward reads, which is empty unless it is kept.
attention = _define(
    "attention",
    f"({_CALL}, bool keeps_state, {_DEFAULTED}) -> (Tensor, Tensor, Tensor)",
    _attention,
    _new_attention,
    partial(_call_has_batch, 1),
)
# `wanted` has an entry for each tensor of the call. A gradient that is not wanted is empty.
attention_backward = _define(
    "attention_backward",
    f"({_CALL}, bool[] wanted, Tensor out, Tensor state, Tensor d_out, Tensor? d_lse, "
    f"{_DEFAULTED}) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    _attention_backward,
    _new_attention_backward,
    partial(_call_has_batch, 5),
)
merge = _define(
    "merge",
    "(Tensor[] parts) -> (Tensor, Tensor)",
    _torch.merge,
    _new_merge,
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
