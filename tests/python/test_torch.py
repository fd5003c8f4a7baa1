"""Unusual tensors, and the package's surface."""

import pytest
import torch

import oracle
import tilewise
from inputs import Maker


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
        "PagedKVCache",
        "PoolFullError",
        "UnknownSequenceError",
        "__version__",
        "append_kv",
        "attention",
        "flash_attn",
        "flex_attention",
        "layouts",
        "merge",
        "paged_attention",
        "patch_torch",
        "scaled_dot_product_attention",
    ]
    public = {name for name in vars(tilewise) if not name.startswith("_")}
    assert public <= {*tilewise.__all__, "distributed", "export", "transformers"}
