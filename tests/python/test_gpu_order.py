"""Hopper's backward pass in which keys add to dQ's sums in order, and the last ones finish them."""

import math

import pytest
import torch

import paths
import tilewise
from training import assert_same_bits, check_gradients, gradients, named, random_d_out

pytestmark = [pytest.mark.gpu, pytest.mark.hopper]

LENGTHS = [3, 300, 0, 1, 700, 129, 64, 0, 513, 5]


def full(gpu, dim, heads):
    return named(gpu.qkv(333, 700, batch=2, heads=heads, dim=dim))


def one_tile_of_keys(gpu, dim, heads):
    return named(gpu.qkv(200, 90, batch=3, heads=heads, dim=dim))


def blind_queries(gpu, dim, heads):
    return named(gpu.qkv(901, 500, batch=2, heads=heads, dim=dim), causal=True)


def unseen_keys(gpu, dim, heads):
    return named(gpu.qkv(400, 1000, heads=2 * heads, kv_heads=heads, dim=dim), window=(150, 30))


def padded(gpu, dim, heads):
    tensors = gpu.qkv(450, 600, batch=4, heads=3 * heads, kv_heads=heads, dim=dim)
    return named(tensors, key_lengths=gpu.integers([600, 0, 128, 257]), causal=True)


def packed(gpu, dim, heads):
    # The last 70 rows belong to no sequence.
    rows = sum(LENGTHS) + 70
    offsets = {"q_offsets": gpu.offsets(LENGTHS), "k_offsets": gpu.offsets(reversed(LENGTHS))}
    return named(gpu.qkv(rows, rows, batch=None, heads=heads, dim=dim), causal=True, **offsets)


PROBLEMS = [full, one_tile_of_keys, blind_queries, unseen_keys, padded, packed]


def poison_free_memory():
    """Nothing zeroes the sums or dQ, so old values in their memory must not pass for them."""
    torch.cuda.empty_cache()
    sizes = [1 << 26] + [1 << 17] * 32  # PyTorch keeps large and small blocks apart
    blocks = [torch.full((size,), math.nan, device="cuda") for size in sizes]
    blocks.clear()


@pytest.mark.parametrize("force", ["group_parts=1", "group_parts=6,spare=129", "gather=1"])
@pytest.mark.parametrize("dim", [64, 88, 128])
def test_gradients(gpu, dim, force):
    for problem in PROBLEMS:
        arguments = problem(gpu, dim, heads=2)
        d_out = random_d_out(gpu, arguments)
        with paths.Path("cuda", f"ordered=1,fused=1,{force}").forced():
            expected = check_gradients(arguments, d_out)
            poison_free_memory()
            assert_same_bits(gradients(arguments, d_out), expected)


# TMA cannot store rows of 100, so a kernel of its own rounds the sums.
@pytest.mark.parametrize("dim", [100, 128])
def test_queries_that_see_only_a_sink_get_no_gradient(gpu, dim):
    sinks = gpu.normal(2, dtype=torch.float32)
    arguments = blind_queries(gpu, dim, heads=2) | {"sinks": sinks, "deterministic": True}
    d_out = random_d_out(gpu, arguments)
    check_gradients(arguments, d_out)
    poison_free_memory()
    assert not gradients(arguments, d_out)["q"][:, : 901 - 500].any()


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("problem", PROBLEMS)
def test_no_race_changes_a_bit(gpu, problem, dim):
    """One multiprocessor that takes every item in turn has nobody to race with."""
    for _ in range(3):
        arguments = problem(gpu, dim, heads=48)
        d_out = random_d_out(gpu, arguments)
        with paths.Path("cuda", "ordered=1,fused=1,group_parts=1").forced():
            found = gradients(arguments, d_out)
        with paths.Path("cuda", "ordered=1,fused=1,group_parts=1,blocks=1").forced():
            assert_same_bits(found, gradients(arguments, d_out))


def test_calls_that_share_the_gpu_do_not_wait_for_each_other(gpu):
    q, k, v = (x.requires_grad_() for x in gpu.qkv(4000, 4000, heads=12, dim=128))
    d_out = gpu.normal(*q.shape)

    def run():
        out = tilewise.attention(q, k, v, deterministic=True)
        return dict(zip("qkv", torch.autograd.grad(out, (q, k, v), d_out), strict=True))

    expected = run()
    torch.cuda.synchronize()
    found = []
    for stream in [torch.cuda.Stream(priority=-(index % 2)) for index in range(4)] * 3:
        with torch.cuda.stream(stream):
            found.append(run())
    torch.cuda.synchronize()
    for each in found:
        assert_same_bits(each, expected)


@pytest.mark.sanitizer
def test_offsets_that_fall_leave_no_item_waiting(gpu):
    tensors = gpu.qkv(1024, 1024, batch=None, heads=2)
    offsets = gpu.offsets([256] * 4)
    valid = named(tensors, q_offsets=offsets, k_offsets=offsets, deterministic=True)
    d_out = random_d_out(gpu, valid)
    expected = gradients(valid, d_out)
    gradients(valid | {"k_offsets": gpu.integers([0, 0, 512, 0, 1024])}, d_out)
    assert_same_bits(gradients(valid, d_out), expected)


@pytest.mark.sanitizer
@pytest.mark.parametrize("problem", [blind_queries, packed])
def test_edges(gpu, problem):
    arguments = problem(gpu, 88, heads=2) | {"deterministic": True}
    check_gradients(arguments, random_d_out(gpu, arguments))
