"""The FP8 benchmarks: what each contender is given, and the figures made from them."""

import json
import sys
import types
from dataclasses import replace

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from tilewise._cli.bench import command, timing  # noqa: E402
from tilewise._cli.bench.contenders import CONTENDERS  # noqa: E402
from tilewise._cli.bench.measure import measure  # noqa: E402
from tilewise._cli.bench.results import CaseResult, Measured, quantizing_pays_from  # noqa: E402
from tilewise._cli.bench.sets import SETS  # noqa: E402

SMALL = replace(SETS["fp8"].cases[1], batch=2, length=96, heads=3, kv_heads=3)


@pytest.fixture(autouse=True)
def short_rounds(monkeypatch):
    monkeypatch.setattr(timing, "REST_SECONDS", 0)
    monkeypatch.setattr(timing, "ROUND_SECONDS", 0)


def test_fa3_is_given_fp8_with_one_scale_a_head(monkeypatch):
    def attention(*qkv, q_descale, k_descale, v_descale, causal, window_size, deterministic):
        restored = []
        for x, scale in zip(qkv, (q_descale, k_descale, v_descale), strict=True):
            assert x.dtype == torch.float8_e4m3fn
            assert (scale.dtype, scale.shape) == (torch.float32, (2, 3))
            assert (x.float().abs().amax((1, 3)) == 448).all()
            restored.append(x.float().transpose(1, 2) * scale[..., None, None])
        out = torch.nn.functional.scaled_dot_product_attention(*restored, is_causal=causal)
        return out.transpose(1, 2).bfloat16()

    package = types.SimpleNamespace(flash_attn_func=attention)
    monkeypatch.setitem(sys.modules, "flash_attn_interface", package)
    contenders = [CONTENDERS["fa3"], CONTENDERS["standard"]]
    fa3, standard = measure(SMALL, contenders, torch.device("cpu")).outcomes.values()
    assert 1e-2 < fa3.error < 6e-2, fa3
    assert standard.reason == "takes no FP8 inputs"


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda:0", marks=[pytest.mark.gpu, pytest.mark.hopper])]
)
def test_a_report_compares_our_three_forms(device, monkeypatch, tmp_path, capsys):
    sections = {"Lengths": [SMALL, replace(SMALL, length=160)]}
    monkeypatch.setitem(SETS, "small", replace(SETS["fp8"], sections=sections))
    command.bench("small", device=device, json_path=tmp_path / "out.json")

    (section,) = json.loads((tmp_path / "out.json").read_text())["sections"]
    rows = section["cases"][0]["contenders"]
    assert 1e-2 < rows["tilewise"]["error"] < 6e-2
    assert rows["quantize"]["error"] < 6e-2
    assert rows["unquantized"]["error"] < 4e-3
    summary = section["quantize_speed_up_over"]["unquantized"]
    output = capsys.readouterr().out
    assert f"{summary['geometric_mean']:.3f}x" in output.partition("quantize's speed")[2]
    assert "Quantising " in output


@pytest.mark.parametrize(
    ("gains", "length"), [((2, 2, 2), 1), ((2, 0.9, 2), 3), ((0.9, 2, 2), 2), ((2, 2, 0.9), None)]
)
def test_quantising_pays_from_just_beyond_its_last_loss(gains, length):
    def result(length, gain):
        outcomes = {"quantize": Measured((1,), 0, 0), "unquantized": Measured((gain,), 0, 0)}
        return CaseResult(replace(SMALL, length=length), outcomes)

    assert quantizing_pays_from([result(*each) for each in enumerate(gains, 1)]) == length


def test_the_accuracy_set_takes_the_shape_of_captured_inputs(tmp_path, capsys):
    q, k, v = np.random.default_rng(0).normal(size=(3, 40, 5, 64))
    np.savez(tmp_path / "in.npz", q=q, k=k, v=v)
    command.bench("fp8-accuracy", device="cpu", inputs=tmp_path / "in.npz")
    assert "B5 N40 H1 d64 causal FP8" in capsys.readouterr().out
