import inspect
import sys

import pytest
import torch

import gradient_oracle
import oracle
from inputs import Maker, run_python
from tilewise import flash_attn
from tilewise.flash_attn import flash_attn_func, flash_attn_varlen_func
from training import for_oracle, named, random_d_out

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
    for form, names in {
        "qkvpacked": "qkv",
        "kvpacked": "q kv",
        "varlen_qkvpacked": "qkv cu_seqlens max_seqlen",
        "varlen_kvpacked": "q kv cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k",
    }.items():
        function = getattr(flash_attn, f"flash_attn_{form}_func")
        assert parameters(function) == required(names) + DEFAULTS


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


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("stacked", ["qkv", "kv"])
def test_stacked_tensors_in_both_passes(make, stacked, packed):
    kv_heads, batch = (4 if stacked == "qkv" else 2), (None if packed else 2)
    tensors = make.qkv(50, 50, batch=batch, heads=4, kv_heads=kv_heads)
    slopes = make.normal(4, dtype=torch.float32).abs() / 8
    options = {"scale": 0.2, "window": (9, 3), "softcap": 2.0, "alibi_slopes": slopes}
    lengths = []
    if packed:
        q_offsets = make.offsets([20, 30])
        k_offsets = q_offsets if stacked == "qkv" else make.offsets([35, 15])
        lengths = [q_offsets, 30] if stacked == "qkv" else [q_offsets, k_offsets, 30, 35]
        options |= {"q_offsets": q_offsets, "k_offsets": k_offsets}
    function = getattr(flash_attn, f"flash_attn_{'varlen_' * packed}{stacked}packed_func")

    def run(q, k, v, dropout=0.0, **_):
        given = [torch.stack([q, k, v], -3)] if stacked == "qkv" else [q, torch.stack([k, v], -3)]
        rest = (dropout, 0.2, False, (9, 3), 2.0, slopes, True, not dropout)
        result = function(*given, *lengths, *rest)
        return (result, None) if dropout else result[:2]

    arguments = named(tensors, **options)
    oracle.Expectation(**arguments).check(*run(**arguments))
    arguments["dropout"], d_out = 0.25, random_d_out(make, arguments)
    expectation = gradient_oracle.Expectation(for_oracle(arguments), d_out, wanted="qkv")
    expectation.check(gradient_oracle.gradients(run, arguments, d_out, wanted="qkv"))


def test_other_peoples_imports_find_us_only_on_request(tmp_path):
    (tmp_path / "flash_attn.py").write_text("raise ImportError('the installed flash_attn')")
    program = """
        import importlib.metadata, importlib.util, sys
        sys.path.insert(0, sys.argv[1])
        import tilewise
        assert importlib.util.find_spec("flash_attn").origin.startswith(sys.argv[1])
        assert "torch" not in sys.modules

        tilewise.flash_attn.install()
        tilewise.flash_attn.install()
        import flash_attn.bert_padding
        from flash_attn import flash_attn_func
        from flash_attn.flash_attn_interface import _flash_attn_backward, flash_attn_varlen_func
        assert flash_attn_func is tilewise.flash_attn.flash_attn_func
        assert flash_attn_varlen_func is tilewise.flash_attn.flash_attn_varlen_func
        assert flash_attn.bert_padding is tilewise.flash_attn.bert_padding
        assert importlib.util.find_spec("flash_attn") is not None
        assert importlib.util.find_spec("flash_attn.layers") is None
        assert importlib.metadata.version("numpy") == sys.modules["numpy"].__version__
        assert "flash_attn" in importlib.metadata.packages_distributions()["flash_attn"]
        print(flash_attn.__version__, importlib.metadata.version("flash-attn"))
    """
    assert run_python(program, tmp_path) == "2.8.3 2.8.3"


def test_a_flash_attn_that_is_in_use_is_not_replaced(monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn", inspect)
    with pytest.raises(RuntimeError, match="imported already"):
        flash_attn.install()
    assert sys.modules["flash_attn"] is inspect
    assert "flash_attn.bert_padding" not in sys.modules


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
    with pytest.raises(ValueError, match=r"expected \(batch, sequence, 3, heads, dim\)"):
        flash_attn.flash_attn_qkvpacked_func(torch.stack([k, v], 2))
    with pytest.raises(TypeError, match="kv is a tuple"):
        flash_attn.flash_attn_kvpacked_func(q, (k, v))
