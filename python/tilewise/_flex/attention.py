"""Checks the arguments of PyTorch's flex_attention, traces its functions and runs the call."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo import eval_frame

from tilewise import _torch_runner
from tilewise._call import BLOCK_SIZE
from tilewise._flex import autograd, tracing
from tilewise._flex.blocks import Blocks, blocks_of
from tilewise._flex.native import Call, Settings
from tilewise._flex.tape import Tape, fixed
from tilewise._sdpa import _check_dense, _restate_error
from tilewise._torch_operators import _number

# These tune PyTorch's kernels, or promise them something. None says what is computed.
_HINTS = (
    *("BLOCK_M", "BLOCK_N", "BLOCK_M1", "BLOCK_N1", "BLOCK_M2", "BLOCK_N2", "SPLIT_KV"),
    *("num_warps", "num_stages", "USE_TMA", "WRITE_DQ", "FORCE_USE_FLEX_ATTENTION"),
    *("PRESCALE_QK", "ROWS_GUARANTEED_SAFE", "BLOCKS_ARE_CONTIGUOUS"),
)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Any] | None,
    block_mask: Any,
    scale: float | None,
    enable_gqa: bool,
    return_lse: bool,
    kernel_options: Mapping[str, Any] | None,
    return_aux: Any,
) -> Any:
    _check_tensors(query, key, value, enable_gqa)
    if kernel_options is not None:
        _check_kernel_options(kernel_options)
    if return_aux is not None:
        _check_request(return_aux, return_lse)
    query, key, value = _torch_runner.autocast(query, key, value)
    call = _traced_call(query, key, value, score_mod, block_mask, scale)

    wants_maxima = return_aux is not None and return_aux.max_scores
    if query.dtype == torch.float8_e4m3fn:
        _refuse_for_float8(call, wants_maxima)
    out, lse, state = autograd.run(call, return_lse or return_aux is not None, wants_maxima)
    out = out.transpose(1, 2)
    if return_aux is None:
        return (out, lse) if return_lse else out
    from torch.nn.attention.flex_attention import AuxOutput

    maxima = state[..., 0].masked_fill(lse == -math.inf, -math.inf) if wants_maxima else None
    return out, AuxOutput(lse=lse if return_aux.lse else None, max_scores=maxima)


# Dynamo follows the call from its caller's frame. Where it cannot, this makes the whole call eager:
# otherwise it would compile each of the tracer's functions, once for every operation.
eval_frame.set_code_exec_strategy(
    attention.__code__,
    eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, eval_frame._FrameAction.SKIP),
)


def _traced_call(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Any] | None,
    block_mask: Any,
    scale: float | None,
) -> Call:
    tape = Tape(query.device, torch.float64 if query.dtype == torch.float64 else torch.float32)
    score_tape = "" if score_mod is None else tracing.score_tape(tape, score_mod)
    mask_tape, blocks, block_size = "", Blocks(), (BLOCK_SIZE, BLOCK_SIZE)
    if block_mask is not None:
        blocks, block_size = blocks_of(block_mask, query, key.shape[2]), block_mask.BLOCK_SIZE
        if block_mask.mask_mod is not None:
            mask_tape = tracing.mask_tape(tape, block_mask.mask_mod)
    settings = Settings(
        score_tape,
        mask_tape,
        tape.reals,
        tape.integers,
        None if scale is None else _number(scale, "scale", "a number or None"),
        fixed(block_size[0]),
        fixed(block_size[1]),
        # As in PyTorch, the output's layout follows the query's, so the same views of it are legal.
        heads_outermost=bool(query.stride(1) > query.stride(2)),
        allow_tf32=_torch_runner.allows_tf32(query),
    )
    q, k, v = (_as_rows(tensor, query.shape[0]) for tensor in (query, key, value))
    return Call(q, k, v, blocks.listed, blocks.full, tape.tensors, settings)


def _as_rows(tensor: Tensor, batch: int) -> Tensor:
    rows = tensor.transpose(1, 2)
    return rows if rows.shape[0] == batch else rows.expand(batch, -1, -1, -1)


def _check_tensors(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> None:
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        _check_dense(name, tensor)
        if tensor.ndim != 4:
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)}; expected (batch, heads, sequence, dim)"
            )
        if tensor.shape[0] != 1 and tensor.shape[0] != query.shape[0]:
            raise ValueError(
                f"{name} has a batch of {tensor.shape[0]}; expected 1 or query's, {query.shape[0]}"
            )
    _restate_error(query, key, value, None)
    heads, kv_heads = query.shape[1], key.shape[1]
    if value.shape[1] != kv_heads:
        raise ValueError(f"value has {value.shape[1]} heads; expected key's {kv_heads}")
    if kv_heads != heads and not (enable_gqa and kv_heads > 0 and heads % kv_heads == 0):
        raise ValueError(
            f"key has {kv_heads} heads; expected query's {heads}, "
            "or with enable_gqa=True a divisor of it"
        )


def _refuse_for_float8(call: Call, wants_maxima: bool) -> None:
    if wants_maxima:
        raise NotImplementedError("return_aux asks for max_scores, but FP8 attention keeps none")
    if _torch_runner._needs_gradient(call.tensors()):
        raise NotImplementedError(
            "an input or a captured tensor requires a gradient, but FP8 attention has none; "
            "run it under torch.no_grad() or torch.inference_mode()"
        )


def _check_kernel_options(kernel_options: Mapping[str, Any]) -> None:
    for name, setting in kernel_options.items():
        is_hint = name.removeprefix("fwd_").removeprefix("bwd_") in _HINTS
        if not is_hint and (name, setting) != ("BACKEND", "AUTO"):
            raise NotImplementedError(
                f"kernel_options has {name}={setting!r}; tilewise runs its own kernels, and "
                f"accepts only BACKEND='AUTO' and these hints: {', '.join(_HINTS)}"
            )


def _check_request(return_aux: object, return_lse: bool) -> None:
    from torch.nn.attention.flex_attention import AuxRequest

    if not isinstance(return_aux, AuxRequest):
        raise TypeError(
            f"return_aux is a {type(return_aux).__name__}; it must be PyTorch's AuxRequest"
        )
    if return_lse:
        raise ValueError("return_lse and return_aux are both given; use AuxRequest(lse=True)")
