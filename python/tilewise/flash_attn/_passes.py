"""flash-attn's two passes as separate calls, from which others build their own autograd Functions.

Callers inspect the parameters' names, and may hand backward an output and LSE that they merged.
"""

import torch
from torch import Tensor

from tilewise import _torch, _torch_runner
from tilewise import _torch_operators as operators
from tilewise._call import SEED_LIMIT, Inputs, Options, PagedInputs, PagedOptions
from tilewise.flash_attn._options import (
    cap_of,
    refuse_dropout_mask,
    refuse_paged_dropout,
    window_of,
)

# The output, the LSE, an empty tensor in place of the dropout mask, and backward's rng_state.
Results = tuple[Tensor, Tensor, Tensor, Tensor]
Destinations = tuple[Tensor | None, Tensor | None, Tensor | None]


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> Results:
    scoring = (dropout_p, softmax_scale, causal, window_size_left, window_size_right, softcap)
    inputs = Inputs(q, k, v, alibi_slopes=alibi_slopes)
    return _forward(inputs, _options(q, *scoring), return_softmax)


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
) -> Results:
    scoring = (dropout_p, softmax_scale, causal, window_size_left, window_size_right, softcap)
    options = _options(q, *scoring)
    if block_table is None:
        if leftpad_k is not None:
            raise NotImplementedError("leftpad_k needs a block_table; packed keys have no padding")
        inputs = Inputs(q, k, v, cu_seqlens_q, cu_seqlens_k, seqused_k, alibi_slopes=alibi_slopes)
        return _forward(inputs, options, return_softmax)
    refuse_paged_dropout(dropout_p)
    lengths = cu_seqlens_k.diff() if seqused_k is None else seqused_k
    paged = PagedInputs(
        q, k, v, block_table, lengths, leftpad_k, cu_seqlens_q, alibi_slopes=alibi_slopes
    )
    out, lse = _torch_runner.paged_attention(paged, PagedOptions(*options[:4]), True, None)
    return out, lse, out.new_empty(0), _rng_state(q, 0.0)


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:
    scoring = (dropout_p, softmax_scale, causal, window_size_left, window_size_right, softcap)
    options = _options(q, *scoring)._replace(deterministic=deterministic)
    inputs = Inputs(q, k, v, alibi_slopes=alibi_slopes)
    return _backward(inputs, options, out, softmax_lse, dout, (dq, dk, dv), rng_state)


def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> Tensor:
    scoring = (dropout_p, softmax_scale, causal, window_size_left, window_size_right, softcap)
    options = _options(q, *scoring)._replace(deterministic=deterministic)
    inputs = Inputs(q, k, v, cu_seqlens_q, cu_seqlens_k, alibi_slopes=alibi_slopes)
    return _backward(inputs, options, out, softmax_lse, dout, (dq, dk, dv), rng_state)


def _options(
    q: Tensor, dropout: float, scale: float, causal: bool, left: int, right: int, softcap: float
) -> Options:
    window, tf32 = window_of((left, right)), _torch_runner.allows_tf32(q)
    return Options(causal, scale, window, cap_of(softcap), dropout, allow_tf32=tf32)


def _rng_state(q: Tensor, dropout: float) -> Tensor:
    """Has flash-attn's shape, for callers that store it. Its first number is the seed."""
    if dropout:
        return torch.randint(SEED_LIMIT, (2,), device=q.device)
    return q.new_zeros(2, dtype=torch.int64)


def _forward(inputs: Inputs, options: Options, return_softmax: bool) -> Results:
    if return_softmax:
        refuse_dropout_mask("return_softmax", options.dropout)
    rng_state = _rng_state(inputs.q, options.dropout)
    if options.dropout:
        inputs = inputs._replace(dropout_seed=rng_state[:1])
    # Asking for the state picks the kernels that round a score as backward will.
    out, lse, _ = operators.attention(*operators.flatten(inputs, options, True))
    return out, lse, out.new_empty(0), rng_state


@torch.no_grad()
def _backward(
    inputs: Inputs,
    options: Options,
    out: Tensor,
    lse: Tensor,
    d_out: Tensor,
    destinations: Destinations,
    rng_state: Tensor | None,
) -> Tensor:
    if options.dropout:
        if rng_state is None:
            raise ValueError("rng_state is None; with a dropout_p it must be what forward returned")
        inputs = inputs._replace(dropout_seed=rng_state[:1])
    for name, gradient, tensor in zip("qkv", destinations, inputs, strict=False):
        if gradient is not None and gradient.shape != tensor.shape:
            raise ValueError(
                f"d{name} has shape {tuple(gradient.shape)}; expected {tuple(tensor.shape)}"
            )
    wanted = [gradient is not None for gradient in destinations]
    wanted += [False] * (len(inputs) - len(wanted))
    dtype = _torch.dtype_for_some_keys(inputs.q)
    if dtype is not inputs.q.dtype:
        inputs = inputs._replace(q=inputs.q.to(dtype), k=inputs.k.to(dtype), v=inputs.v.to(dtype))
    results = (out.to(dtype), _state_of(lse, inputs.q), d_out.to(dtype), None)
    gradients = operators.attention_backward(*operators.flatten(inputs, options, wanted, *results))
    for destination, gradient in zip(destinations, gradients, strict=False):
        if destination is not None:
            destination.copy_(gradient)
    return lse.new_empty(0)


def _state_of(lse: Tensor, q: Tensor) -> Tensor:
    """A row's maximum and sum, whose LSE is the given one. Either infinity marks an empty row."""
    state = operators.new_lse(q, 2)
    if lse.shape != state.shape[:-1]:
        raise ValueError(
            f"softmax_lse has shape {tuple(lse.shape)}; expected {tuple(state.shape[:-1])}"
        )
    limits, is_empty = torch.finfo(state.dtype), lse.isinf()
    state[..., 0] = lse
    state[..., 0].masked_fill_(is_empty, limits.min)
    # A sum of exactly 1 would tell the kernels that one key has all the weight.
    state[..., 1].fill_(1 + limits.eps).masked_fill_(is_empty, 0)
    return state
