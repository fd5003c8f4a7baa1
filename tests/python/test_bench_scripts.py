"""The developers' scripts under bench/, and the demo."""

import os
import runpy
import sys
from pathlib import Path

import pytest

import tilewise

torch = pytest.importorskip("torch")

from tilewise._cli.bench import sets, timing  # noqa: E402
from tilewise._cli.bench.case import Case  # noqa: E402

REPOSITORY = Path(__file__).resolve().parents[2]


@pytest.fixture
def script(monkeypatch):
    def load(path, *arguments):
        monkeypatch.setattr(sys, "argv", [path, *arguments])
        return runpy.run_path(str(REPOSITORY / path))

    return load


def test_tune_forces_each_configuration_and_names_the_wrong_one(script, monkeypatch, capsys):
    shape = {"batch": 1, "length": 64, "heads": 16, "kv_heads": 16, "dim": 32, "dtype": "float32"}
    cases = [Case(**shape), Case(**shape, causal=True)]
    monkeypatch.setitem(sets.SETS, "dense", sets.CaseSet({"Small": cases}, device="cpu"))
    monkeypatch.setattr(timing, "REST_SECONDS", 0)
    attention = tilewise.attention

    def spoils_one_row_when_forced(*arguments, **options):
        output = attention(*arguments, **options)
        if os.environ["TILEWISE_FORCE"] == "spoil=1":
            output[0, 30, 1] = 0  # In a head that the float64 sample leaves out.
        return output

    monkeypatch.setattr(tilewise, "attention", spoils_one_row_when_forced)
    status = script("bench/tune.py", "--only", "d32 !causal", "", "spoil=1")["main"]()
    output = capsys.readouterr().out
    assert status == 1
    assert "B1 N64 H16 d32" in output
    assert "causal" not in output
    assert "#2 WRONG" in output
    assert "#1 WRONG" not in output


def test_first_use_times_calls_that_reach_the_kernel(script):
    functions = script("bench/first_use.py")
    before = tilewise._core.call_count()
    seconds = functions["eager_seconds"](torch.device("cpu"))
    assert list(seconds) == ["tilewise", "PyTorch's SDPA"]
    expected = functions["EAGER_CALLS"] * (1 + functions["EAGER_ROUNDS"])
    assert tilewise._core.call_count() - before == expected


def test_captured_activations_reproduce_the_models_attention(script):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(
        n_layer=3, n_head=2, n_embd=16, initializer_range=0.5, attn_implementation="eager"
    )
    model = transformers.GPT2Model(config).eval()
    token_ids = torch.arange(20).view(1, 20)
    q, k, _ = script("bench/capture_activations.py")["capture"](model, token_ids)
    weights = model(token_ids, output_attentions=True).attentions
    for layer, head in enumerate((0, 1, 0)):
        last_row = (k[:, layer] @ q[-1, layer] / 8**0.5).softmax(0)
        torch.testing.assert_close(last_row, weights[layer][0, head, -1])


@pytest.fixture
def tiny_model(tmp_path):
    transformers = pytest.importorskip("transformers")
    tokenizers = pytest.importorskip("tokenizers")
    words = {word: index for index, word in enumerate(["?", "the", "a", "is", "of", "to"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    config = transformers.LlamaConfig(
        vocab_size=len(words),
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=3,
        num_attention_heads=2,
        max_position_embeddings=200,
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    return str(tmp_path)


def test_the_demo_runs_each_layer_through_the_kernel(script, tiny_model, capsys):
    script("examples/demo.py", "--model", tiny_model)["main"]()
    output = " ".join(capsys.readouterr().out.split())
    assert "reads 200 tokens" in output
    assert "calls to our kernel 0 3" in output


def test_the_demo_names_a_model_that_it_cannot_load(script, tmp_path):
    pytest.importorskip("transformers")
    with pytest.raises(SystemExit, match="cannot load the model"):
        script("examples/demo.py", "--model", str(tmp_path))["main"]()
