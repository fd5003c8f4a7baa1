"""A PagedKVCache beside plain lists of tokens, from which every result is computed densely."""

import math
import zlib
from itertools import accumulate

import torch

import oracle
import tilewise

LAYERS, HEADS, KV_HEADS, DIM = 2, 4, 2, 64
_TABLE_ROWS = 4099


class MirroredCache:
    """As in a model, a token's K and V depend on its namespace and on all tokens up to it."""

    def __init__(self, make, **options):
        self.make, self.window = make, options.get("window")
        self.cache = tilewise.PagedKVCache(
            LAYERS, KV_HEADS, DIM, dtype=make.dtype, device=make.device, **options
        )
        self.cache.k_pages.fill_(math.nan)
        self.cache.v_pages.fill_(math.nan)
        self._keys = make.normal(LAYERS, _TABLE_ROWS, KV_HEADS, DIM)
        self._values = make.normal(LAYERS, _TABLE_ROWS, KV_HEADS, options.get("value_dim", DIM))
        self.tokens, self.namespaces = {}, {}

    def add(self, tokens=(), namespace=""):
        sequence = self.cache.add(tokens, namespace=namespace)
        self.tokens[sequence] = list(tokens)[: self.cache.length(sequence)]
        self.namespaces[sequence] = namespace
        return sequence

    def computed(self, tokens, namespace=""):
        sequence = self.add(tokens, namespace)
        self.run([sequence], [list(tokens)[self.cache.length(sequence) :]])
        return sequence

    def match(self, tokens, namespace=""):
        sequence = self.add(tokens, namespace)
        length = len(self.tokens[sequence])
        self.assert_contents(sequence)
        self.free(sequence)
        return length

    def fork(self, parent):
        sequence = self.cache.fork(parent)
        self.tokens[sequence] = list(self.tokens[parent])
        self.namespaces[sequence] = self.namespaces[parent]
        return sequence

    def truncate(self, sequence, length):
        self.cache.truncate(sequence, length)
        del self.tokens[sequence][length:]

    def free(self, sequence):
        self.cache.free(sequence)
        del self.tokens[sequence]

    def append(self, sequences, chunks, step=None):
        step = self.cache.append(sequences, chunks, step=step)
        for sequence, chunk in zip(sequences, chunks, strict=True):
            self.tokens[sequence] += chunk
        return step

    def dense(self, layer, sequence):
        def mixed(state, token):
            return zlib.crc32(str(token).encode(), state)

        states = accumulate(
            self.tokens[sequence], mixed, initial=mixed(0, self.namespaces[sequence])
        )
        rows = self.make.integers((state % _TABLE_ROWS for state in states), torch.int64)[1:]
        return self._keys[layer, rows], self._values[layer, rows]

    def new_rows(self, layer, sequences, chunks):
        """q, k and v for chunks that have been appended."""
        pairs = [
            [x[len(x) - len(chunk) :] for x in self.dense(layer, sequence)]
            for sequence, chunk in zip(sequences, chunks, strict=True)
        ]
        k, v = map(torch.cat, zip(*pairs, strict=True))
        return self.make.normal(len(k), HEADS, DIM), k, v

    def expectation(self, layer, sequences, chunks, q, window=None, **options):
        keys, values = zip(*(self.dense(layer, sequence) for sequence in sequences), strict=True)
        return oracle.Expectation(
            q,
            torch.cat(keys),
            torch.cat(values),
            q_offsets=self.make.offsets(map(len, chunks)),
            k_offsets=self.make.offsets(map(len, keys)),
            causal=True,
            window=(self.window if window is None else window, None),
            **options,
        )

    def run(self, sequences, chunks, **options):
        """Appends, and checks every layer's attention."""
        step, calls = self.append(sequences, chunks), []
        for layer in range(LAYERS):
            q, k, v = self.new_rows(layer, sequences, chunks)
            out, lse = step.attention(layer, q, k, v, return_lse=True, **options)
            calls.append((out, lse, self.expectation(layer, sequences, chunks, q, **options)))
        oracle.check_together(calls)
        return step

    def assert_contents(self, sequence):
        table = self.make.integers(self.cache.block_table(sequence), torch.int64)
        length = len(self.tokens[sequence])
        assert self.cache.length(sequence) == length
        held = table.repeat_interleave(self.cache.page_size)[:length] >= 0
        for layer in range(LAYERS):
            pools = self.cache.k_pages, self.cache.v_pages
            for pool, expected in zip(pools, self.dense(layer, sequence), strict=True):
                assert torch.equal(pool[layer, table].flatten(0, 1)[:length][held], expected[held])

    def pool_bits(self, pages=slice(None)):
        pools = self.cache.k_pages[:, pages], self.cache.v_pages[:, pages]
        return torch.cat([pool.flatten() for pool in pools]).view(torch.uint8)
