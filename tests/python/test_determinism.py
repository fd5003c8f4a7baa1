"""Equal inputs give equal bits in every gradient, on request."""

from contextlib import contextmanager

import pytest
import torch

import tilewise
from inputs import Maker
from tilewise import _core
from tilewise.flash_attn import flash_attn_func
from training import assert_same_bits, check_gradients, gradients, named, random_d_out


@contextmanager
def deterministic_algorithms():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.fixture
def _three_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(threads)


@pytest.mark.usefixtures("_three_threads")
@pytest.mark.parametrize("summed_bias", [False, True])
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_fifty_runs_give_the_same_bits(make, dim, summed_bias):
    length, heads = (1000, 8) if make.device == "cuda" else (130, 2)
    tensors = make.qkv(length, length, batch=3, heads=heads, kv_heads=heads // 2, dim=dim)
    arguments = named(tensors, causal=True, deterministic=True)
    if summed_bias:
        # Rounding to a narrower type would hide most differences in the order of a sum.
        arguments["bias"] = make.normal(length, length, dtype=torch.float32)
    d_out = random_d_out(make, arguments)
    first = check_gradients(arguments, d_out)
    for _ in range(49):
        assert_same_bits(gradients(arguments, d_out), first)


@pytest.mark.usefixtures("_three_threads")
def test_slopes_sinks_and_a_bias_over_keys_repeat_too(make):
    shapes = {"bias": (200,), "alibi_slopes": (4,), "sinks": (4,)}
    extras = {
        name: make.normal(*shape, dtype=torch.float32).abs() / 8 for name, shape in shapes.items()
    }
    arguments = named(make.qkv(200, 200, batch=3, heads=4), deterministic=True, **extras)
    d_out = random_d_out(make, arguments)
    first = gradients(arguments, d_out)
    for _ in range(49):
        assert_same_bits(gradients(arguments, d_out), first)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("run", [tilewise.attention, flash_attn_func])
def test_the_keyword_and_pytorchs_switch_reach_the_library(monkeypatch, run, compiled):
    asked, backward = [], _core.attention_backward
    monkeypatch.setattr(
        _core, "attention_backward", lambda *call: asked.append(call[-1]) or backward(*call)
    )
    q, k, v = Maker("cpu", torch.float32).qkv(4, 4)
    q.requires_grad_()
    if compiled:
        torch.compiler.reset()
        run = torch.compile(run, backend="aot_eager", fullgraph=True)
    run(q, k, v).sum().backward()
    run(q, k, v, deterministic=True).sum().backward()
    with deterministic_algorithms():
        run(q, k, v).sum().backward()
    assert asked == [False, True, True]
    if not compiled:  # a compiled graph refuses a switch between its passes
        loss = run(q, k, v).sum()
        with deterministic_algorithms():
            loss.backward()
        assert asked[3:] == [True]
