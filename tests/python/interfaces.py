"""Each way into the library, as a function of (batch of 1, sequence, heads, dim) tensors."""

import pytest
import torch

import tilewise
from tilewise.flash_attn import flash_attn_func, flash_attn_varlen_func


def varlen(q, k, v):
    offsets = torch.arange(2, dtype=torch.int32, device=q.device) * q.shape[1]
    return flash_attn_varlen_func(q[0], k[0], v[0], offsets, offsets, 16, 16)[None]


def sdpa(q, k, v):
    out = tilewise.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)))
    return out.transpose(1, 2)


def merged(q, k, v):
    return tilewise.merge(tilewise.attention(q, k, v, return_lse=True))[0]


WAYS_IN = pytest.mark.parametrize(
    "run", [tilewise.attention, flash_attn_func, varlen, sdpa, merged]
)
