"""Autograd, torch.compile and unusual tensors."""

import pytest
import torch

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
