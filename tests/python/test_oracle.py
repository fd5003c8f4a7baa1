"""The oracle and the accuracy rule are themselves checked, against PyTorch and by hand."""

import math

import pytest
import torch
import torch.nn.functional as functional

import gradient_oracle
import oracle
import philox
from inputs import Maker


def test_oracle_agrees_with_pytorch():
    make = Maker("cpu", torch.float64)
    q, k, v = make.qkv(9, 9, batch=2, heads=4, kv_heads=2, dim=8, value_dim=5)
    bias = make.normal(4, 9, 9)
    hidden = torch.ones(9, 9, dtype=torch.bool).triu(1)
    expected = functional.scaled_dot_product_attention(
        *(x.transpose(1, 2) for x in (q, k, v)),
        bias.masked_fill(hidden, -math.inf),
        enable_gqa=True,
    )
    out, _ = oracle.attention(q, k, v, causal=True, bias=bias)
    torch.testing.assert_close(out, expected.transpose(1, 2), rtol=1e-12, atol=1e-14)


def test_oracle_agrees_with_arithmetic_by_hand():
    q = torch.tensor([2.0]).view(1, 1, 1, 1)
    k = v = torch.tensor([5.0, 1.0, 3.0, math.nan]).view(1, 4, 1, 1)
    out, lse = oracle.attention(
        q,
        k,
        v,
        scale=0.5,
        softcap=2.0,
        window=(1, None),
        key_lengths=torch.tensor([3]),
        alibi_slopes=torch.tensor([0.25]),
        sinks=torch.tensor([1.0]),
    )
    first, second = math.exp(2 * math.tanh(0.5) - 0.25), math.exp(2 * math.tanh(1.5))
    assert out.item() == pytest.approx((first + 3 * second) / (first + second + math.e), rel=1e-14)
    assert lse.item() == pytest.approx(math.log(first + second + math.e), rel=1e-14)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_the_rule_rejects_a_lost_key_and_a_nan(dtype):
    q, k, v = Maker("cpu", dtype).qkv(100, 100)
    expectation = oracle.Expectation(q, k, v)
    right = expectation.out.to(dtype)
    expectation.check(right)
    with pytest.raises(AssertionError):
        expectation.check(oracle.attention(q, k[:, 1:], v[:, 1:])[0].to(dtype))
    right[0, 0, 0, 0] = math.nan
    with pytest.raises(AssertionError):
        expectation.check(right)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_the_rule_rejects_gradients_that_miss_a_query(dtype):
    make = Maker("cpu", dtype)
    arguments, d_out = dict(zip("qkv", make.qkv(100, 100), strict=True)), make.normal(1, 100, 1, 64)
    expectation = gradient_oracle.Expectation(arguments, d_out)
    right = {name: exact.to(dtype) for name, exact in expectation.exact.items()}
    expectation.check(right)
    d_out[:, 0] = 0
    for name, wrong in gradient_oracle.gradients(oracle.attention, arguments, d_out).items():
        with pytest.raises(AssertionError):
            expectation.check(right | {name: wrong})


@pytest.mark.parametrize(
    ("words", "answer"),
    [
        ((0, 0, 0), (0xFF1DAE59, 0x6CD10DF2)),
        ((2**32 - 1,) * 3, (0x2C3F628B, 0xAB4FD7AD)),
        ((0x243F6A88, 0x85A308D3, 0x13198A2E), (0xDD7CE038, 0xF62A4C12)),
    ],
)
def test_philox_gives_the_known_answers_of_random123(words, answer):
    assert philox.philox(*words) == answer
