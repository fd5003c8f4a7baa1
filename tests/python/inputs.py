"""Seeded inputs, and the checks that most tests end with."""

import math
import os
import subprocess
import sys
import textwrap
from itertools import accumulate
from pathlib import Path

import torch

import oracle
import tilewise

LAYOUTS = [
    "contiguous",
    "heads_first",
    "padded",
    "odd_rows",
    "odd_start",
    "spaced",
    "reversed_axes",
]


class Maker:
    def __init__(self, device, dtype, path=None, seed=0):
        self.device, self.dtype, self.path = device, dtype, path
        self.generator = torch.Generator(device).manual_seed(seed)

    def normal(self, *shape, dtype=None):
        values = torch.randn(shape, generator=self.generator, device=self.device)
        return values.to(dtype or self.dtype)

    def coin(self, *shape, probability=0.7):
        return torch.rand(shape, generator=self.generator, device=self.device) < probability

    def full(self, *shape, value):
        return torch.full(shape, value, dtype=self.dtype, device=self.device)

    def integers(self, values, dtype=torch.int32):
        return torch.tensor(list(values), dtype=dtype, device=self.device)

    def offsets(self, lengths, dtype=torch.int32):
        return self.integers(accumulate(lengths, initial=0), dtype)

    def qkv(self, queries, keys, *, batch=1, heads=1, kv_heads=None, dim=64, value_dim=None):
        """A batch of None makes packed tensors."""
        lead, kv_heads = () if batch is None else (batch,), kv_heads or heads
        return (
            self.normal(*lead, queries, heads, dim),
            self.normal(*lead, keys, kv_heads, dim),
            self.normal(*lead, keys, kv_heads, value_dim or dim),
        )

    def probe(self, queries, keys, *, heads=1):
        """Q = 0 and V[j] = j + 1, so an output is the mean of j + 1 over the visible keys."""
        q, k, v = self.qkv(queries, keys, heads=heads, kv_heads=1)
        counts = torch.arange(1, keys + 1, device=self.device).view(1, keys, 1, 1)
        return q.zero_(), k, v.copy_(counts)


def laid_out(tensor, layout):
    """The same values with other strides or alignment, and NaN in all the memory between them."""
    if layout == "contiguous":
        return tensor
    if layout == "heads_first":
        return tensor.transpose(-2, -3).contiguous().transpose(-2, -3)
    if layout == "reversed_axes":
        axes = list(reversed(range(tensor.ndim)))
        return tensor.permute(axes).contiguous().permute(axes)
    *outer, dim = tensor.shape
    width, columns = {
        "padded": (dim + 16, slice(8, 8 + dim)),
        "odd_rows": (dim + 3, slice(0, dim)),
        "odd_start": (dim + 8, slice(1, 1 + dim)),
        "spaced": (2 * dim, slice(0, None, 2)),
    }[layout]
    return tensor.new_full((*outer, width), math.nan)[..., columns].copy_(tensor)


def check_attention(q, k, v, **options):
    out, lse = tilewise.attention(q, k, v, return_lse=True, **options)
    oracle.Expectation(q, k, v, **options).check(out, lse)
    return out, lse


def assert_rows(out, rows):
    """Every component of output row i is rows[i], to two units of the type's rounding."""
    expected = torch.as_tensor(rows, dtype=torch.float64).to(out.device).view(-1, 1, 1)
    tolerance = oracle.allowed_error(out.dtype, 0)
    torch.testing.assert_close(out.double(), expected.expand(out.shape), rtol=tolerance, atol=0)


def run_python(program, *arguments, **environment):
    """Runs a program in a new process that sees this copy of tilewise; returns what it printed."""
    folders = [str(Path(tilewise.__file__).parents[1]), str(Path(__file__).parent)]
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(program), *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(folders), **environment},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()
