"""Hopper's backward pass in which keys add to dQ's sums in order, and the last ones finish them."""

import pytest
import torch

import paths
import tilewise
from training import assert_same_bits, check_gradients, gradients, named, random_d_out
from uneven_calls import PROBLEMS, blind_queries, packed, poison_free_memory

pytestmark = [pytest.mark.gpu, pytest.mark.hopper]

IN_ORDER = paths.Path("cuda", "ordered=1")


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

    found = []
    with IN_ORDER.forced():
        expected = run()
        torch.cuda.synchronize()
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
    with IN_ORDER.forced():
        expected = gradients(valid, d_out)
        gradients(valid | {"k_offsets": gpu.integers([0, 0, 512, 0, 1024])}, d_out)
        assert_same_bits(gradients(valid, d_out), expected)


@pytest.mark.sanitizer
@pytest.mark.parametrize("problem", [blind_queries, packed])
def test_edges(gpu, problem):
    arguments = problem(gpu, 88, heads=2) | {"deterministic": True}
    with IN_ORDER.forced():
        check_gradients(arguments, random_d_out(gpu, arguments))
