"""Seeded random calls and choices of gradients, against the oracle."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import gradient_oracle
import paths
from gradient_oracle import DIFFERENTIABLE
from inputs import LAYOUTS, Maker, laid_out
from random_calls import FEATURES, Family, build, cases, families
from training import for_oracle, gradients, named, random_d_lse, random_d_out

# An error norm over a handful of numbers is mostly luck, so a small case is drawn many times.
ENOUGH_ROWS = 32


def evidence(name, exact):
    """How many rows of a gradient hold their own rounding errors. A zero counts for something."""
    rows = exact.any(dim=-1) if name in "qkv" else exact != 0
    return rows.sum().item() or ENOUGH_ROWS // 2


def check(case, device, wanted, losses, d_out_layout="contiguous", **training_options):
    if {"sinks", "alibi_slopes"} & {*wanted} & {*case.family.features}:
        case = replace(case, kv_heads=2, group=max(case.group, 3))  # a draw gives one number a head
    torch.manual_seed(case.seed)
    make = Maker(device, case.family.dtype, seed=case.seed)
    draws, rows, d_out_norms = {}, {}, []
    while not rows or min(rows.values()) < ENOUGH_ROWS:
        tensors, options = build(case, make)
        arguments = named(tensors, **options, **training_options)
        d_out = laid_out(random_d_out(make, arguments), d_out_layout) if "out" in losses else None
        d_lse = random_d_lse(make, arguments) if "lse" in losses else None
        expected = gradient_oracle.Expectation(for_oracle(arguments), d_out, d_lse, wanted)
        d_out_norms.append(expected.d_out_norm)
        for name, gradient in gradients(arguments, d_out, d_lse, wanted).items():
            exact = expected.exact[name]
            draws.setdefault(name, []).append((gradient, exact, expected.standard[name]))
            rows[name] = rows.get(name, 0) + evidence(name, exact)
    for name, own in draws.items():
        stacks = map(torch.stack, zip(*own, strict=True))
        gradient_oracle.assert_within_rule(*stacks, make.dtype, math.hypot(*d_out_norms), name)


LOSSES = st.sampled_from([("out",), ("out",), ("out", "lse"), ("lse",)])


@pytest.mark.parametrize("cpu_path", paths.as_parameters(paths.BACKWARD_CPU_PATHS))
@pytest.mark.parametrize("dtype", paths.CPU_DTYPES, ids=paths.name_of)
@settings(max_examples=10)
@given(data=st.data())
def test_any_call_on_the_cpu(cpu_path, dtype, data):
    family = replace(data.draw(families()), dtype=dtype)
    present = [name for name in DIFFERENTIABLE if name in "qkv" or name in family.features]
    subsets = st.lists(st.sampled_from(present), min_size=1, unique=True)
    with cpu_path.forced():
        check(
            data.draw(cases(family, paths.CPU_DTYPES)),
            "cpu",
            wanted=data.draw(st.just(present) | subsets),
            losses=data.draw(LOSSES),
            d_out_layout=data.draw(st.sampled_from(LAYOUTS)),
            dropout=data.draw(st.sampled_from([0, 0, 0.3])),
            deterministic=data.draw(st.booleans()),
        )


# On a GPU, layouts and the set of gradients each choose kernels, so a test keeps them fixed.
QKV = ("q", "k", "v")
EVERY_PATH = [
    (Family(torch.bfloat16, 128, 128), QKV, 0),
    (Family(torch.float16, 64, 64, ("softcap", "alibi_slopes", "sinks")), DIFFERENTIABLE, 0.3),
]
CHOSEN_PATH = [
    (Family(torch.float16, 64, 64, FEATURES), DIFFERENTIABLE, 0),
    (Family(torch.bfloat16, 64, 64, ("bias",)), QKV, 0),
    (Family(torch.bfloat16, 256, 256), QKV, 0),
    (Family(torch.bfloat16, 192, 128, ("sinks",)), ("k", "sinks"), 0),
    (Family(torch.float16, 80, 80, ("alibi_slopes",)), ("q", "alibi_slopes"), 0),
    (Family(torch.float16, 33, 250), QKV, 0.3),
]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("gpu_path", "family", "wanted", "dropout"),
    [(path, *rest) for path in paths.BACKWARD_GPU_PATHS for rest in EVERY_PATH]
    + [(paths.Path("cuda"), *rest) for rest in CHOSEN_PATH],
    ids=lambda value: "+".join(value) if isinstance(value, tuple) else str(value),
)
@settings(max_examples=10)
@given(data=st.data())
def test_any_call_on_the_gpu(gpu_path, family, wanted, dropout, data):
    extra_dtype = torch.float32 if family.dtype == torch.float16 else family.dtype
    case = data.draw(cases(family, [extra_dtype]))
    case = replace(
        case,
        layouts=("heads_first", "padded", "contiguous"),
        broadcast=(*case.broadcast[:2], False, False),
    )
    with gpu_path.forced():
        check(case, "cuda", wanted, data.draw(LOSSES), dropout=dropout)
