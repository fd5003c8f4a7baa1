"""Cases for ring attention, and the check that their shards make up the oracle's result."""

from typing import NamedTuple

import torch

import gradient_oracle
import oracle
from inputs import Maker
from training import named, random_d_lse, random_d_out


def positions_of(rank, ranks, length):
    chunks = torch.arange(length).view(2 * ranks, -1)
    return torch.cat([chunks[rank], chunks[-1 - rank]])


def joined(shards, dim=1):
    ranks, stacked = len(shards), torch.cat(shards, dim)
    order = torch.cat([positions_of(rank, ranks, stacked.shape[dim]) for rank in range(ranks)])
    return stacked.index_select(dim, order.argsort().to(stacked.device))


class Case(NamedTuple):
    """Whole sequences. `arguments` has q, k, v and the options."""

    arguments: dict
    d_out: torch.Tensor | None
    d_lse: torch.Tensor | None = None
    wanted: str = "qkv"

    def check(self, by_rank):
        """Each rank gave its (out, lse, gradients by name)."""
        outs, lses, gradients = zip(*by_rank, strict=True)
        oracle.Expectation(**self.arguments).check(joined(outs), joined(lses, dim=2))
        found = {name: joined([own[name] for own in gradients]) for name in gradients[0]}
        gradient_oracle.Expectation(*self).check(found)


def random_case(dtype, queries=96, keys=96, *, device="cpu", uses_lse=False, sizes=None, **options):
    make = Maker(device, dtype)
    sizes = {"batch": 2, "heads": 6, "kv_heads": 2, "dim": 32} | (sizes or {})
    arguments = named(make.qkv(queries, keys, **sizes), **options)
    d_lse = random_d_lse(make, arguments) if uses_lse else None
    return Case(arguments, random_d_out(make, arguments), d_lse)
