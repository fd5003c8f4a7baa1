"""Runs our backward pass, and the checks that most gradient tests end with."""

from functools import partial

import torch

import gradient_oracle
import oracle
import philox
import tilewise
from gradient_oracle import DIFFERENTIABLE


def named(tensors, **options):
    return dict(zip("qkv", tensors, strict=True)) | options


def gradients(arguments, d_out, d_lse=None, wanted=DIFFERENTIABLE):
    run = partial(tilewise.attention, return_lse=True)
    return gradient_oracle.gradients(run, arguments, d_out, d_lse, wanted)


def ones_like_out(arguments):
    q, v = arguments["q"], arguments["v"]
    return q.new_ones(*q.shape[:-1], v.shape[-1])


def random_d_out(make, arguments):
    return make.normal(*arguments["q"].shape[:-1], arguments["v"].shape[-1])


def random_d_lse(make, arguments):
    *batch, queries, heads, _ = arguments["q"].shape
    return make.normal(*batch, heads, queries)


def next_seed(device):
    """The dropout seed that the next call on the device will draw."""
    generators = torch.cuda if torch.device(device).type == "cuda" else torch
    state = generators.get_rng_state()
    seed = torch.randint(2**63 - 1, (1,), device=device).item()
    generators.set_rng_state(state)
    return seed


def for_oracle(arguments, seed=None):
    """The oracle's arguments for the next call, or for one with the given dropout seed."""
    arguments = dict(arguments)
    arguments.pop("deterministic", None)
    if probability := arguments.pop("dropout", 0):
        layout = (arguments.get(name) for name in ("q", "k", "q_offsets", "k_offsets"))
        seed = next_seed(arguments["q"].device) if seed is None else seed
        arguments["gains"] = philox.gains(seed, probability, *layout)
    return arguments


def check_gradients(arguments, d_out, d_lse=None, wanted=DIFFERENTIABLE):
    expectation = gradient_oracle.Expectation(for_oracle(arguments), d_out, d_lse, wanted)
    found = gradients(arguments, d_out, d_lse, wanted)
    expectation.check(found)
    return found


def check_both_passes(make, arguments):
    expectation = oracle.Expectation(**for_oracle(arguments))
    expectation.check(*tilewise.attention(**arguments, return_lse=True))
    check_gradients(arguments, random_d_out(make, arguments), random_d_lse(make, arguments))


def assert_same_bits(first, second):
    assert first.keys() == second.keys()
    for name in first:
        assert torch.equal(first[name], second[name]), name
