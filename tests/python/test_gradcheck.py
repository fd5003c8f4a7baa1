"""Float64 gradients against finite differences of our own forward pass."""

import math
from itertools import combinations

import pytest
import torch

import tilewise
from gradient_oracle import DIFFERENTIABLE
from inputs import Maker
from training import named

OPTIONS = (
    "packed",
    "causal",
    "window",
    "key_lengths",
    "bias",
    "mask",
    "alibi_slopes",
    "softcap",
    "sinks",
    "dropout",
)


def problem(names):
    make, packed = Maker("cpu", torch.float64), "packed" in names
    queries, keys, batch = (5, 7, None) if packed else (3, 4, 2)
    choices = {
        "causal": True,
        "window": (1, 1),
        "key_lengths": make.integers([2, 3]),
        "bias": make.normal(queries, keys),
        "mask": make.coin(2, queries, keys),
        "alibi_slopes": make.normal(2, 2),
        "softcap": 1.5,
        "sinks": make.normal(2),
        "dropout": 0.4,
    }
    options = {name: choices[name] for name in names if name != "packed"}
    if packed:
        options |= {"q_offsets": make.offsets([3, 2]), "k_offsets": make.offsets([2, 5])}
    tensors = make.qkv(queries, keys, batch=batch, heads=2, kv_heads=1, dim=3, value_dim=2)
    return named(tensors, **options)


def finite(out, lse):
    return out, lse.masked_fill(lse == -math.inf, 0)


def gradcheck(run, tensors):
    assert torch.autograd.gradcheck(
        run, [x.requires_grad_() for x in tensors], atol=1e-8, rtol=1e-6
    )


@pytest.mark.parametrize(
    "names",
    [names for count in (0, 1, 2, 9, 10) for names in combinations(OPTIONS, count)],
    ids="+".join,
)
def test_options_alone_in_pairs_and_together(names):
    arguments = problem(names)
    varied = [name for name in DIFFERENTIABLE if name in arguments]

    def run(*tensors):
        torch.default_generator.manual_seed(1)
        changed = dict(zip(varied, tensors, strict=True))
        return finite(*tilewise.attention(**arguments | changed, return_lse=True))

    gradcheck(run, [arguments[name] for name in varied])


@pytest.mark.parametrize("lead", [(), (2,)], ids=["packed", "batched"])
def test_merge(lead):
    make = Maker("cpu", torch.float64)
    tensors = [make.normal(*lead, *shape) for _ in range(3) for shape in [(3, 2, 4), (2, 3)]]
    gradcheck(lambda *flat: tilewise.merge(*zip(flat[::2], flat[1::2], strict=True)), tensors)
