"""A user's functions evaluated densely by PyTorch, as the oracle for flex_attention."""

import math
from functools import partial

import torch
from torch.nn.attention.flex_attention import create_block_mask

import gradient_oracle
import oracle
import tilewise


def heads_first(make, queries, keys, **sizes):
    return [x.transpose(1, 2) for x in make.qkv(queries, keys, **sizes)]


def coordinates(shape, device):
    return [
        torch.arange(size, device=device).view(-1, *[1] * (3 - axis))
        for axis, size in enumerate(shape)
    ]


def dense_scores(q, k, score_mod=None, mask_mod=None, scale=None):
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    scores = q @ k.repeat_interleave(q.shape[1] // k.shape[1], dim=1).mT * scale
    indices = coordinates(scores.shape, q.device)
    default_dtype = torch.get_default_dtype()
    # Integers that are divided take the default type.
    torch.set_default_dtype(torch.promote_types(q.dtype, torch.float32))
    try:
        if score_mod is not None:
            scores = score_mod(scores, *indices).to(q.dtype).expand_as(scores)
        return scores if mask_mod is None else scores.masked_fill(~mask_mod(*indices), -math.inf)
    finally:
        torch.set_default_dtype(default_dtype)


def dense_attention(q, k, v, score_mod=None, mask_mod=None, scale=None):
    scores = dense_scores(q, k, score_mod, mask_mod, scale)
    sees_nothing = (scores == -math.inf).all(dim=-1, keepdim=True)
    scores = scores.masked_fill(sees_nothing, 0)  # or the row's gradients would be NaN
    weights = scores.softmax(dim=-1).masked_fill(sees_nothing, 0)
    lse = scores.logsumexp(dim=-1).masked_fill(sees_nothing[..., 0], -math.inf)
    return weights @ v.repeat_interleave(q.shape[1] // v.shape[1], dim=1), lse


def _ours(q, k, v, score_mod, mask_mod, scale, block_mask, block_size):
    if block_mask is None and mask_mod is not None:
        sizes = (*q.shape[:3], k.shape[2])
        block_mask = create_block_mask(mask_mod, *sizes, device=q.device, BLOCK_SIZE=block_size)
    return tilewise.flex_attention(
        q, k, v, score_mod, block_mask, scale, enable_gqa=True, return_lse=True
    )


def _results_and_gradients(attend, build, qkv, d_out, d_lse, convert):
    leaves = []

    def learn(values):
        leaves.append(convert(values).detach().requires_grad_())
        return leaves[-1]

    out, lse = attend(*map(learn, qkv), *build(learn))
    loss = (out * d_out).sum() + (lse.nan_to_num(neginf=0) * d_lse).sum()
    return out, lse, *torch.autograd.grad(loss, leaves, materialize_grads=True)


def check_variant(make, qkv, build, *, scale=None, block_mask=None, block_size=128):
    """`build(learn)` gives (score_mod, mask_mod), and passes what they train through `learn`."""
    q, _, v = qkv
    d_out, d_lse = make.normal(*q.shape[:3], v.shape[3]), make.normal(*q.shape[:3])
    run = partial(_results_and_gradients, build=build, qkv=qkv, d_out=d_out, d_lse=d_lse)
    ours = partial(_ours, scale=scale, block_mask=block_mask, block_size=block_size)
    dense = partial(dense_attention, scale=scale)
    out, lse, *gradients = zip(
        run(ours, convert=lambda x: x),
        run(dense, convert=torch.Tensor.double),
        run(dense, convert=lambda x: x),
        strict=True,
    )
    assert out[0].dtype == q.dtype
    oracle.assert_within_rule(*out)
    oracle.assert_lse_within_rule(*lse)
    norm = d_out.double().norm().item()
    for place, gradient in enumerate(gradients):
        gradient_oracle.assert_within_rule(*gradient, q.dtype, norm, f"gradient {place}")
