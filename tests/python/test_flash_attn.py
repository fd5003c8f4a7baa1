import inspect

import pytest
import torch

import oracle
from inputs import Maker
from tilewise.flash_attn import flash_attn_func, flash_attn_varlen_func

DEFAULTS = [
    ("dropout_p", 0.0),
    ("softmax_scale", None),
    ("causal", False),
    ("window_size", (-1, -1)),
    ("softcap", 0.0),
    ("alibi_slopes", None),
    ("deterministic", False),
    ("return_attn_probs", False),
]


def test_signatures_are_those_of_flash_attn_2():
    def parameters(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    def required(names):
        return [(name, inspect.Parameter.empty) for name in names.split()]

    assert parameters(flash_attn_func) == required("q k v") + DEFAULTS
    assert parameters(flash_attn_varlen_func) == [
        *required("q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"),
        *DEFAULTS,
        ("block_table", None),
    ]


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({}, {}),
        ({"softcap": -1.0}, {}),
        ({"causal": True, "softmax_scale": 0.2}, {"causal": True, "scale": 0.2}),
        ({"window_size": (7, -1)}, {"window": (7, None)}),
        ({"window_size": [-1, 0], "deterministic": True}, {"causal": True}),
    ],
    ids=str,
)
def test_options_keep_their_meaning(make, theirs, ours):
    tensors = make.qkv(40, 70, batch=2, heads=4, kv_heads=2)
    out = flash_attn_func(*tensors, **theirs)
    oracle.Expectation(*tensors, **ours).check(out)
    assert out.is_contiguous()


def test_packed_with_every_option_by_position(make):
    tensors = make.qkv(40, 70, batch=None, heads=4, kv_heads=2)
    q_offsets, k_offsets = make.offsets([25, 15]), make.offsets([20, 50])
    slopes = make.normal(2, 4, dtype=torch.float32).abs() / 8
    out, lse, dropout_mask = flash_attn_varlen_func(
        *tensors, q_offsets, k_offsets, 25, 50, 0.0, 0.2, True, (9, 3), 2.0, slopes, False, True
    )
    options = {"scale": 0.2, "causal": True, "window": (9, 3), "softcap": 2.0}
    oracle.Expectation(
        *tensors, q_offsets=q_offsets, k_offsets=k_offsets, alibi_slopes=slopes, **options
    ).check(out, lse)
    assert dropout_mask.numel() == 0


def test_refusals():
    make = Maker("cpu", torch.float32)
    q, k, v = make.qkv(4, 4)
    packed = (q[0], k[0], v[0], make.offsets([4]), make.offsets([4]), 4, 4)
    with pytest.raises(NotImplementedError, match=r"return_attn_probs with a dropout_p of 0\.1"):
        flash_attn_func(q, k, v, 0.1, return_attn_probs=True)
    with pytest.raises(NotImplementedError, match=r"return_attn_probs with a dropout_p of 0\.1"):
        flash_attn_varlen_func(*packed, 0.1, return_attn_probs=True)
    with pytest.raises(NotImplementedError, match="block_table has no dropout"):
        flash_attn_varlen_func(*packed, 0.1, block_table=make.integers([0])[None])
    with pytest.raises(TypeError, match="cu_seqlens_k is None"):
        flash_attn_varlen_func(q, k, v, None, None, 4, 4)
    with pytest.raises(TypeError, match="window_size is 3"):
        flash_attn_func(q, k, v, window_size=3)
