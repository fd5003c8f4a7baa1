"""Translates PyTorch's scaled_dot_product_attention into calls with one batch dimension."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from tilewise import _torch_runner
from tilewise._call import Inputs, Options


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    for name, tensor in (("query", q), ("key", k), ("value", v)):
        _check_dense(name, tensor)
        if tensor.ndim < 2:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}; expected (..., length, dim)")
    q, k, v = _torch_runner.autocast(q, k, v)  # before broadcasting makes them larger

    top_left = True
    if mask is not None:
        _check_dense("attn_mask", mask)
        if _torch_runner.is_causal_bias(mask):
            top_left = _read_causal_bias(mask, q.shape[-2], k.shape[-2], is_causal)
            is_causal, mask = True, None
    # As in PyTorch's fused kernels, the output's layout follows the query's.
    heads_outermost = q.ndim != 4 or q.stride(1) > q.stride(2)
    options = Options(
        is_causal, scale, dropout=dropout_p, top_left=top_left, heads_outermost=heads_outermost
    )

    try:
        if q.ndim == k.ndim == v.ndim == 4 and _needs_no_broadcast(q, k, v, enable_gqa):
            return _one_batch_dimension(q, k, v, mask, options)
        return _broadcast_and_run(q, k, v, mask, options, enable_gqa)
    except (TypeError, ValueError):
        _restate_error(q, k, v, mask)  # only now, so that a correct call pays nothing
        raise


def _check_dense(name: str, tensor: object) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; it must be a torch.Tensor")
    if tensor.is_nested:
        raise TypeError(
            f"{name} is a nested tensor; it must be dense. "
            "tilewise.attention takes packed sequences with q_offsets and k_offsets."
        )


def _restate_error(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> None:
    """The library's own messages have other names, and transposed shapes."""
    if mask is not None and mask.dtype != torch.bool and not mask.is_floating_point():
        raise TypeError(
            f"attn_mask has dtype {mask.dtype}; expected bool or a floating type"
        ) from None
    if k.shape[-1] != q.shape[-1]:
        raise ValueError(
            f"key has shape {tuple(k.shape)}; expected query's last dimension, {q.shape[-1]}"
        ) from None
    if v.shape[-2] != k.shape[-2]:
        raise ValueError(
            f"value has shape {tuple(v.shape)}; expected key's length, {k.shape[-2]}"
        ) from None


def _read_causal_bias(mask: Tensor, queries: int, keys: int, is_causal: bool) -> bool:
    """Returns whether the bias aligns top-left."""
    from torch.nn.attention.bias import CausalBias, CausalVariant

    assert isinstance(mask, CausalBias)
    if is_causal:
        raise ValueError("attn_mask is a causal bias, so is_causal must be False")
    if (mask.seq_len_q, mask.seq_len_kv) != (queries, keys):
        raise ValueError(
            f"attn_mask is a causal bias for {mask.seq_len_q} queries and {mask.seq_len_kv} keys; "
            f"expected {queries} and {keys}"
        )
    return mask.variant == CausalVariant.UPPER_LEFT


def _needs_no_broadcast(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> bool:
    q_shape, kv_shape = q.shape, k.shape[:2]
    return (
        kv_shape == v.shape[:2]
        and q_shape[0] == kv_shape[0]
        and (enable_gqa or q_shape[1] == kv_shape[1])
    )


def _one_batch_dimension(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Options
) -> Tensor:
    bias = None
    if mask is not None and mask.dtype != torch.bool:
        bias, mask = mask, None
    inputs = Inputs(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), bias=bias, mask=mask)
    out: Tensor = _torch_runner.attention(inputs, options, False)[0]
    return out.transpose(1, 2)


def _broadcast_and_run(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Options, enable_gqa: bool
) -> Tensor:
    rank = max(q.ndim, k.ndim, v.ndim)
    q, k, v = (_with_rank(tensor, max(rank, 4)) for tensor in (q, k, v))
    batch = _joint_shape(q.shape[:-3], k.shape[:-3], v.shape[:-3], "leading dimensions")
    if enable_gqa:
        heads = q.shape[-3]
        kv_heads = _grouped_heads(heads, k.shape[-3], v.shape[-3])
    else:
        what = "head counts (grouped heads need enable_gqa=True)"
        (heads,) = _joint_shape(q.shape[-3:-2], k.shape[-3:-2], v.shape[-3:-2], what)
        kv_heads = 1 if k.shape[-3] == v.shape[-3] == 1 else heads
    q = _expanded(q, batch, heads)
    k, v = _expanded(k, batch, kv_heads), _expanded(v, batch, kv_heads)

    if mask is not None:
        scores = (*q.shape[:-1], k.shape[-2])
        sizes = zip(reversed(mask.shape), reversed(scores), strict=False)
        if mask.ndim > rank or any(size not in (1, wanted) for size, wanted in sizes):
            raise ValueError(
                f"attn_mask has shape {tuple(mask.shape)}; "
                f"expected one that broadcasts to {scores[-rank:]}"
            )
        mask = _with_rank(mask, q.ndim)
    out = _any_batch_dimensions(q, k, v, mask, options)
    return out.view(out.shape[-rank:])


def _grouped_heads(heads: int, k_heads: int, v_heads: int) -> int:
    if k_heads == v_heads:
        return k_heads
    if k_heads == 0 or v_heads == 0 or heads % k_heads != 0 or heads % v_heads != 0:
        raise ValueError(
            f"key has {k_heads} heads and value has {v_heads}; both must divide query's {heads}"
        )
    return heads


def _with_rank(tensor: Tensor, rank: int) -> Tensor:
    return tensor[(None,) * (rank - tensor.ndim)]


def _joint_shape(
    q: Sequence[int], k: Sequence[int], v: Sequence[int], what: str
) -> tuple[int, ...]:
    joint = []
    for sizes in zip(q, k, v, strict=True):
        size = next((size for size in sizes if size != 1), 1)
        if any(other not in (1, size) for other in sizes):
            raise ValueError(
                f"query, key and value have {tuple(q)}, {tuple(k)} and {tuple(v)} as their {what}; "
                "expected sizes that are equal or 1"
            )
        joint.append(size)
    return tuple(joint)


def _expanded(tensor: Tensor, batch: tuple[int, ...], heads: int) -> Tensor:
    if tensor.shape[-3] not in (1, heads):  # K and V are grouped differently
        tensor = tensor.repeat_interleave(heads // tensor.shape[-3], dim=-3)
    return tensor.expand(*batch, heads, -1, -1)


def _flattens_with(mask: Tensor, batch: Sequence[int]) -> bool:
    """Whether the mask's batch dimensions become one, in place, that broadcasts to the batch."""
    axes = [(mask.shape[axis], mask.stride(axis)) for axis in range(len(batch))]
    axes = [(size, stride) for size, stride in axes if size != 1]
    if axes and mask.shape[:-3] != batch:
        return False
    return mask.numel() == 0 or all(
        outer_stride == size * stride for (_, outer_stride), (size, stride) in pairwise(axes)
    )


def _any_batch_dimensions(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Options
) -> Tensor:
    # Flattening may copy Q, K and V, which are small. A mask is never copied, nor expanded, which
    # would expand its gradient: it takes more calls.
    batch = q.shape[:-3]
    if mask is not None and 0 in batch:
        mask = mask.expand(*batch, -1, -1, -1)
    if mask is not None and not _flattens_with(mask, batch):
        masks = [mask.squeeze(0)] * batch[0] if mask.shape[0] == 1 else mask.unbind()
        slices = zip(q.unbind(), k.unbind(), v.unbind(), masks, strict=True)
        return torch.stack([_any_batch_dimensions(*tensors, options) for tensors in slices])
    q, k, v = (tensor.flatten(0, -4) for tensor in (q, k, v))
    out = _one_batch_dimension(q, k, v, None if mask is None else mask.flatten(0, -4), options)
    return out.view(*batch, *out.shape[1:])
