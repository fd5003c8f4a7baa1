"""Calls whose tiles of keys meet many, few or none of the queries."""

import math

import torch

from training import named

LENGTHS = [3, 300, 0, 1, 700, 129, 64, 0, 513, 5]


def full(gpu, dim, heads):
    return named(gpu.qkv(333, 700, batch=2, heads=heads, dim=dim))


def one_tile_of_keys(gpu, dim, heads):
    return named(gpu.qkv(200, 90, batch=3, heads=heads, dim=dim))


def blind_queries(gpu, dim, heads):
    return named(gpu.qkv(901, 500, batch=2, heads=heads, dim=dim), causal=True)


def unseen_keys(gpu, dim, heads):
    return named(gpu.qkv(400, 1000, heads=2 * heads, kv_heads=heads, dim=dim), window=(150, 30))


def padded(gpu, dim, heads):
    tensors = gpu.qkv(450, 600, batch=4, heads=3 * heads, kv_heads=heads, dim=dim)
    return named(tensors, key_lengths=gpu.integers([600, 0, 128, 257]), causal=True)


def packed(gpu, dim, heads):
    # The last 70 rows belong to no sequence.
    rows = sum(LENGTHS) + 70
    offsets = {"q_offsets": gpu.offsets(LENGTHS), "k_offsets": gpu.offsets(reversed(LENGTHS))}
    return named(gpu.qkv(rows, rows, batch=None, heads=heads, dim=dim), causal=True, **offsets)


PROBLEMS = [full, one_tile_of_keys, blind_queries, unseen_keys, padded, packed]


def poison_free_memory():
    """Nothing zeroes gradients or their shares, so old values must not pass for them."""
    torch.cuda.empty_cache()
    sizes = [1 << 26] + [1 << 17] * 32  # PyTorch keeps large and small blocks apart
    blocks = [torch.full((size,), math.nan, device="cuda") for size in sizes]
    blocks.clear()
