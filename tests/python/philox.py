"""The dropout mask from its definition, in NumPy, sharing nothing with the library."""

from itertools import pairwise

import numpy as np
import torch

WORD = np.uint64(0xFFFFFFFF)
SHIFT = np.uint64(32)


def philox(left, right, key):
    """Philox-2x32-10, on words held in uint64."""
    left, right, key = (np.asarray(word, np.uint64) & WORD for word in (left, right, key))
    for _ in range(10):
        product = left * np.uint64(0xD256D193)
        left, right = (product >> SHIFT) ^ key ^ right, product & WORD
        key = (key + np.uint64(0x9E3779B9)) & WORD
    return left, right


def random_bits(seed, sequence, heads, queries, keys):
    """Sixteen bits for each (head, query, key) of one sequence."""
    head, query, key = np.ogrid[:heads, :queries, :keys]
    stream_key, offset = philox(*philox(sequence, head, seed % 2**32), seed // 2**32)
    words = philox(query & ~8, (key & ~8).astype(np.uint64) + offset, stream_key)
    word = np.where(query & 8, words[1], words[0]).astype(np.int64)
    return np.where(key & 8, word >> 16, word & 0xFFFF)


def gains(seed, probability, q, k, q_offsets=None, k_offsets=None):
    """What dropout multiplies each weight by, in the shape of the scores."""
    *batch, queries, heads, _ = q.shape
    keys = k.shape[-3]
    bits = np.zeros((*batch, heads, queries, keys), np.int64)
    if q_offsets is None:
        for sequence in range(len(q)):
            bits[sequence] = random_bits(seed, sequence, heads, queries, keys)
    else:
        spans = zip(pairwise(q_offsets.tolist()), pairwise(k_offsets.tolist()), strict=True)
        for sequence, (rows, columns) in enumerate(spans):
            own = bits[:, slice(*rows), slice(*columns)]
            own[...] = random_bits(seed, sequence, *own.shape)
    is_kept = bits >= round(probability * 2**16)
    return torch.from_numpy(is_kept / (1 - probability)).to(q.device)
