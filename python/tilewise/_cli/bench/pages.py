"""A case's keys and values, scattered over a pool of pages."""

from dataclasses import dataclass

import torch

from .case import Case


@dataclass(frozen=True)
class Pages:
    """Laid out as `tilewise.paged_attention` takes them."""

    k: torch.Tensor
    v: torch.Tensor
    table: torch.Tensor
    lengths: torch.Tensor


def scatter(case: Case, k: torch.Tensor, v: torch.Tensor) -> Pages:
    """The pool has only the pages in use, and those of a shared prefix once."""
    size = case.page_size
    assert size is not None
    lengths = torch.tensor(case.key_counts)
    starts = lengths.cumsum(0) - lengths if case.packed else case.length * torch.arange(case.batch)
    page_starts = torch.arange(0, case.length, size)
    shared_pages = case.shared // size
    owned = page_starts < lengths[:, None]
    owned[1:, :shared_pages] = False
    first_tokens = (starts[:, None] + page_starts)[owned]
    order = torch.randperm(len(first_tokens), generator=torch.Generator().manual_seed(0))

    table = torch.zeros(owned.shape, dtype=torch.int32)
    table[owned] = order.argsort().int()
    table[1:, :shared_pages] = table[0, :shared_pages]
    k, v = k.flatten(0, -3), v.flatten(0, -3)
    tokens = (first_tokens[order, None] + torch.arange(size)).clamp(max=len(k) - 1).to(k.device)
    k_pages = k[tokens]
    v_pages = k_pages[..., : case.latent] if case.latent else v[tokens]
    return Pages(k_pages, v_pages, table.to(k.device), lengths.int().to(k.device))
