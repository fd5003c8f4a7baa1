"""Autograd, torch.compile and unusual tensors."""

import pytest
import torch
from torch.autograd import forward_ad

import oracle
import tilewise
from inputs import Maker
from tilewise import _core
from tilewise.flash_attn import flash_attn_func, flash_attn_varlen_func


def varlen(q, k, v):
    offsets = torch.tensor([0, q.shape[1]], dtype=torch.int32, device=q.device)
    return flash_attn_varlen_func(q[0], k[0], v[0], offsets, offsets, 16, 16)[None]


def sdpa(q, k, v):
    return tilewise.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v))).transpose(
        1, 2
    )


def merged(q, k, v):
    return tilewise.merge(tilewise.attention(q, k, v, return_lse=True))[0]


WAYS_IN = pytest.mark.parametrize(
    "run", [tilewise.attention, flash_attn_func, varlen, sdpa, merged]
)


@WAYS_IN
def test_forward_takes_gradients_and_backward_says_it_is_missing(make, run):
    q, k, v = make.qkv(16, 16, heads=2)
    expectation = oracle.Expectation(q, k, v)
    k = torch.nn.Parameter(k)
    out = run(q, k, v)
    expectation.check(out.detach())
    with pytest.raises(NotImplementedError, match="has no backward pass"):
        out.sum().backward()
    with torch.no_grad():
        assert not run(q, k, v).requires_grad


@pytest.mark.parametrize("name", ["bias", "alibi_slopes", "sinks"])
def test_no_gradient_is_silently_zero(name):
    extra = {name: torch.zeros(1, requires_grad=True)}
    _, lse = tilewise.attention(*Maker("cpu", torch.float32).qkv(4, 4), return_lse=True, **extra)
    with pytest.raises(NotImplementedError, match=r"tilewise\.attention has no backward pass"):
        lse.sum().backward()


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_no_tangent_is_silently_lost():
    q, k, v = Maker("cpu", torch.float32).qkv(4, 4)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        tilewise.attention(forward_ad.make_dual(q, k), k, v)


@WAYS_IN
def test_compiled_callers_reach_our_kernel(run):
    make = Maker("cpu", torch.float32)
    torch.compiler.reset()
    compiled = torch.compile(lambda q, k, v: run(q * 2, k, v) / 2, backend="aot_eager")
    for length in (16, 16, 23):
        q, k, v = make.qkv(length, length, heads=2)
        calls = _core.call_count()
        out = compiled(q, k, v)
        assert _core.call_count() == calls + 1
        assert torch.equal(out, run(q * 2, k, v) / 2)


def test_inference_mode(make):
    with torch.inference_mode():
        tensors = make.qkv(16, 16)
        oracle.Expectation(*tensors).check(tilewise.attention(*tensors))


def test_a_lazily_negated_tensor_is_not_read_with_the_wrong_sign():
    q, k, v = Maker("cpu", torch.float32).qkv(16, 16)
    negated = torch.complex(v, v).conj().imag
    with pytest.raises(ValueError, match=r"v .*resolve_neg"):
        tilewise.attention(q, k, negated)


def test_the_public_surface():
    assert sorted(tilewise.__all__) == [
        "__version__",
        "attention",
        "flash_attn",
        "merge",
        "scaled_dot_product_attention",
    ]
    public = {name for name in vars(tilewise) if not name.startswith("_")}
    assert public <= {*tilewise.__all__, "transformers"}
