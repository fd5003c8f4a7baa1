"""The tensors of a case: seeded random ones, or activations captured from a model."""

import itertools
import zipfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from ..errors import CommandError
from .case import Case
from .pages import Pages, scatter


@dataclass(frozen=True)
class Inputs:
    """Laid out as `tilewise.attention` takes them."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    bias: torch.Tensor | None = None
    offsets: torch.Tensor | None = None
    key_lengths: torch.Tensor | None = None
    #: The gradient of the output.
    d_out: torch.Tensor | None = None
    #: `k` and `v` again, for the contenders that read pages.
    pages: Pages | None = None

    @property
    def qkv(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        return self.q, self.k, self.v

    def with_own_cache(self) -> "Inputs":
        k, v = _copies(self.k, self.v)
        if self.pages is None:
            return replace(self, k=k, v=v)
        k_pages, v_pages = _copies(self.pages.k, self.pages.v)
        return replace(self, k=k, v=v, pages=replace(self.pages, k=k_pages, v=v_pages))


def _copies(k: torch.Tensor, v: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """A V that is part of K stays so."""
    copy = k.clone()
    return copy, copy[..., : v.shape[-1]] if v.data_ptr() == k.data_ptr() else v.clone()


@dataclass(frozen=True)
class Activations:
    """Q, K and V of one sequence, each (tokens, heads, dim)."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor

    @property
    def dim(self) -> int:
        return self.q.shape[-1]


def load_activations(path: Path) -> Activations:
    expected = "an .npz file of finite float arrays q, k and v, of one shape (tokens, heads, dim)"
    try:
        with path.open("rb") as stream, np.lib.npyio.NpzFile(stream) as file:
            q, k, v = (torch.from_numpy(file[name]) for name in "qkv")
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror}") from error
    except (KeyError, TypeError, ValueError, zipfile.BadZipFile) as error:
        raise CommandError(f"{path} is not {expected}") from error
    if not (q.shape == k.shape == v.shape and q.ndim == 3 and q.numel() > 0):
        shapes = ", ".join(str(tuple(x.shape)) for x in (q, k, v))
        raise CommandError(f"{path} has shapes {shapes}; expected {expected}")
    if not all(x.is_floating_point() and x.isfinite().all() for x in (q, k, v)):
        raise CommandError(f"{path} has values that are not finite floats; expected {expected}")
    return Activations(q, k, v)


def make_inputs(case: Case, device: torch.device, activations: Activations | None = None) -> Inputs:
    dtype: torch.dtype = getattr(torch, case.dtype)
    generator = torch.Generator(device).manual_seed(0)
    batch, keys = (1, sum(case.key_counts)) if case.packed else (case.batch, case.length)
    queries = 1 if case.decode else keys

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, dtype=dtype, device=device)

    def repeated(captured: torch.Tensor, rows: int, heads: int) -> torch.Tensor:
        tokens, captured_heads, _ = captured.shape
        token = torch.arange(keys - rows, keys, device=device) % tokens
        # A query head comes from the same captured head as its keys, or no score would be real.
        kv_head = torch.arange(batch * heads, device=device) // (heads // case.kv_heads)
        head = kv_head.view(batch, 1, heads) % captured_heads
        return captured.to(device, dtype)[token.view(1, rows, 1), head]

    def operand(name: str, rows: int, heads: int) -> torch.Tensor:
        if activations is None:
            values = normal(batch, rows, heads, case.dim)
        else:
            values = repeated(getattr(activations, name), rows, heads)
        if case.outliers:
            chosen = torch.rand(values.shape, generator=generator, device=device) < 1e-3
            values += 10 * normal(*values.shape) * chosen
        return values[0] if case.packed else values

    def integers(values: list[int]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device=device)

    q = operand("q", queries, case.heads)
    k = operand("k", keys, case.kv_heads)
    v = k[..., : case.latent] if case.latent else operand("v", keys, case.kv_heads)
    if case.shared:
        for x in (k, v):
            x[1:, : case.shared] = x[0, : case.shared]
    return Inputs(
        q=q,
        k=k,
        v=v,
        bias=normal(1, case.heads, queries, keys) if case.bias else None,
        offsets=integers([0, *itertools.accumulate(case.key_counts)]) if case.packed else None,
        key_lengths=integers(list(case.lengths)) if case.decode and case.lengths else None,
        d_out=normal(*q.shape) if case.backward else None,
        pages=scatter(case, k, v) if case.paged else None,
    )
