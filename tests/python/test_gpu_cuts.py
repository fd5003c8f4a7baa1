"""Hopper's backward passes in which several blocks share the work of one tile of keys."""

import pytest
import torch

import paths
from training import assert_same_bits, check_gradients, gradients, named, random_d_out
from uneven_calls import PROBLEMS, packed, padded, poison_free_memory

pytestmark = [pytest.mark.gpu, pytest.mark.hopper]

WHOLE = "fused=1,ordered=0,group_parts=1"


def check_again_on_poison(gpu, arguments):
    d_out = random_d_out(gpu, arguments)
    expected = check_gradients(arguments, d_out)
    poison_free_memory()
    found = gradients(arguments, d_out)
    assert_same_bits({name: found[name] for name in "kv"}, {name: expected[name] for name in "kv"})
    # dQ's additions come in no fixed order, so it may be rounded the other way.
    torch.testing.assert_close(found["q"], expected["q"], rtol=2**-7, atol=1e-5)


# Nine splits leave some of them without queries.
@pytest.mark.parametrize("cuts", ["query_splits=2,group_parts=3", "query_splits=9"])
@pytest.mark.parametrize(
    ("dim", "force"), [(64, "fused=1,ordered=0"), (88, "fused=0"), (192, "fused=1"), (256, "")]
)
def test_split_queries(gpu, dim, force, cuts):
    with paths.Path("cuda", f"{cuts},{force}").forced():
        for problem in PROBLEMS:
            check_again_on_poison(gpu, problem(gpu, dim, heads=2))


@pytest.mark.parametrize("wanted", ["k", "v"])
def test_shares_of_one_gradient_with_an_odd_width(gpu, wanted):
    arguments = named(gpu.qkv(700, 130, heads=2, kv_heads=1, dim=37), causal=True)
    d_out = random_d_out(gpu, arguments)
    with paths.Path("cuda", "query_splits=1").forced():
        expected = gradients(arguments, d_out, wanted=(wanted,))[wanted]
    with paths.Path("cuda", "query_splits=5,group_parts=2").forced():
        found = gradients(arguments, d_out, wanted=(wanted,))[wanted]
    torch.testing.assert_close(found, expected, rtol=2**-7, atol=1e-4)


@pytest.mark.parametrize(("dim", "force"), [(136, ""), (192, ""), (192, "gather=1")])
def test_twins(gpu, dim, force):
    with paths.Path("cuda", f"{WHOLE},{force}").forced():
        for problem in PROBLEMS:
            check_again_on_poison(gpu, problem(gpu, dim, heads=2))


@pytest.mark.parametrize(("dim", "value_dim"), [(192, 128), (160, 40), (64, 192), (128, 192)])
def test_twins_with_values_of_another_width(gpu, dim, value_dim):
    tensors = gpu.qkv(301, 333, batch=2, heads=4, kv_heads=2, dim=dim, value_dim=value_dim)
    with paths.Path("cuda", WHOLE).forced():
        check_again_on_poison(gpu, named(tensors, causal=True))


# Items of odd, even and no steps follow each other, dealt out in turn or claimed.
@pytest.mark.parametrize("problem", PROBLEMS)
def test_twins_stay_together_over_many_items(gpu, problem):
    for _ in range(3):
        arguments = problem(gpu, 192, heads=48)
        d_out = random_d_out(gpu, arguments)
        with paths.Path("cuda", WHOLE).forced():
            found = gradients(arguments, d_out)
        with paths.Path("cuda", "fused=0,group_parts=1").forced():
            expected = gradients(arguments, d_out)
        assert torch.equal(found["k"], expected["k"])
        assert torch.equal(found["v"], expected["v"])
        torch.testing.assert_close(found["q"], expected["q"], rtol=2**-7, atol=2e-3)


@pytest.mark.sanitizer
@pytest.mark.parametrize("force", [WHOLE, "fused=1,query_splits=3"])
@pytest.mark.parametrize("problem", [padded, packed])
def test_edges(gpu, problem, force):
    arguments = problem(gpu, 136, heads=4)
    with paths.Path("cuda", force).forced():
        check_gradients(arguments, random_d_out(gpu, arguments))
