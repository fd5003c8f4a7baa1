"""The developers' scripts under bench/."""

import os

import pytest
import torch

import tilewise
from scripts import load_script, run_script
from tilewise._cli.bench import sets, timing
from tilewise._cli.bench.case import Case


def test_tune_forces_each_configuration_and_names_the_wrong_one(monkeypatch, capsys):
    shape = {"batch": 1, "length": 64, "heads": 16, "kv_heads": 16, "dim": 32, "dtype": "float32"}
    cases = [Case(**shape), Case(**shape, causal=True)]
    monkeypatch.setitem(sets.SETS, "dense", sets.CaseSet({"Small": cases}, device="cpu"))
    monkeypatch.setattr(timing, "REST_SECONDS", 0)
    attention = tilewise.attention

    def spoils_one_row_when_forced(*arguments, **options):
        output = attention(*arguments, **options)
        if os.environ["TILEWISE_FORCE"] == "gather=1":
            output[0, 30, 1] = 0  # In a head that the float64 sample leaves out.
        return output

    monkeypatch.setattr(tilewise, "attention", spoils_one_row_when_forced)
    status = run_script("bench/tune.py", "--only", "d32 !causal", "", "gather=1")
    output = capsys.readouterr().out
    assert status == 1
    assert "B1 N64 H16 d32" in output
    assert "causal" not in output
    assert "#2 WRONG" in output
    assert "#1 WRONG" not in output


def test_first_use_times_calls_that_reach_the_kernel():
    functions = load_script("bench/first_use.py")
    before = tilewise._core.call_count()
    seconds = functions["eager_seconds"](torch.device("cpu"))
    assert list(seconds) == ["tilewise.attention", "flash_attn_func", "PyTorch's SDPA"]
    expected = 2 * functions["EAGER_CALLS"] * (1 + functions["EAGER_ROUNDS"])
    assert tilewise._core.call_count() - before == expected


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [("gpt2", {}), ("llama", {"num_key_value_heads": 2, "intermediate_size": 16})],
)
def test_captured_activations_reproduce_the_models_attention(kind, sizes):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(
        kind, num_hidden_layers=5, num_attention_heads=4, hidden_size=32, **sizes
    )
    config.initializer_range = 0.3
    model = transformers.AutoModel.from_config(config, attn_implementation="eager").eval()
    token_ids = torch.arange(20).view(1, 20)
    weights = model(token_ids, output_attentions=True).attentions
    q, k, _ = load_script("bench/capture_activations.py")["capture"](model, token_ids)
    for layer, head in enumerate((0, 1, 2, 3, 0)):
        last_row = (k[:, layer] @ q[-1, layer] / 8**0.5).softmax(0)
        torch.testing.assert_close(last_row, weights[layer][0, head, -1])


def test_tune_compares_every_row_of_each_gradient(monkeypatch, capsys):
    case = Case(batch=1, length=64, heads=16, kv_heads=16, dim=32, dtype="float32")
    monkeypatch.setitem(sets.SETS, "dense", sets.CaseSet({"Small": [case]}, device="cpu"))
    monkeypatch.setattr(timing, "REST_SECONDS", 0)
    attention = tilewise.attention

    def spoils_one_row_of_dk_when_forced(q, k, v, **options):
        if os.environ["TILEWISE_FORCE"] == "gather=1":
            k = k.clone()
            k[0, 30, 1] = k[0, 30, 1].detach()  # In a head that the float64 sample leaves out.
        return attention(q, k, v, **options)

    monkeypatch.setattr(tilewise, "attention", spoils_one_row_of_dk_when_forced)
    assert run_script("bench/tune.py", "--pass", "both", "", "gather=1") == 1
    forward, backward = capsys.readouterr().out.split("B1 N64 H16 d32 backward")
    assert "WRONG" not in forward
    assert "#2 WRONG" in backward
    assert "#1 " not in backward
