"""The scripts under examples/."""

import re

import pytest

import tilewise
from scripts import run_script, save_tiny_model

pytest.importorskip("transformers")


def test_the_demo_runs_each_layer_through_the_kernel(tmp_path, capsys):
    run_script("examples/demo.py", "--model", save_tiny_model(tmp_path, "llama"))
    output = " ".join(capsys.readouterr().out.split())
    assert "reads 200 tokens" in output
    assert "calls to our kernel 0 3" in output


def test_the_demo_names_a_model_that_it_cannot_load(tmp_path):
    with pytest.raises(SystemExit, match="cannot load the model"):
        run_script("examples/demo.py", "--model", str(tmp_path))


@pytest.fixture
def train(capsys):
    def losses_and_calls(*arguments):
        before = tilewise._core.call_count()
        run_script("examples/train.py", "--length", "24", "--batch", "2", *arguments)
        output = capsys.readouterr().out
        assert re.search(r"[1-9][\d,]* tokens/s, peak memory [1-9][\d,]* MiB", output)
        losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
        return losses, tilewise._core.call_count() - before

    return losses_and_calls


def test_training_follows_eager_attentions_loss(train):
    small = "--layers", "1", "--heads", "1", "--dropout", "0", "--steps", "3"
    (ours, calls), (eager, eager_calls) = train(*small), train(*small, "--attention", "eager")
    assert calls >= 3
    assert eager_calls == 0
    assert ours == pytest.approx(eager, rel=1e-3)
    assert ours[2] < ours[0]


def test_training_starts_from_a_saved_model_with_dropout(train, tmp_path):
    tiny_gpt2 = save_tiny_model(tmp_path, "gpt2")
    losses, calls = train("--pretrained", tiny_gpt2, "--steps", "2")
    assert calls >= 6
    assert len(losses) == 2
    assert max(losses) < 3  # A guess among its six words scores 1.8; among GPT-2's tokens, 10.8.
    with pytest.raises(SystemExit, match="--length of at most 200"):
        train("--pretrained", tiny_gpt2, "--length", "201")


def test_training_refuses_another_kind_of_model(train, tmp_path):
    with pytest.raises(SystemExit, match="it is a llama, not a GPT-2"):
        train("--pretrained", save_tiny_model(tmp_path, "llama"))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--steps 0", "0 is not positive"),
        ("--dropout 1", "--dropout is 1.0"),
        ("--length 1", "a token to predict"),
        ("--pretrained any --heads 2", "brings its own"),
    ],
)
def test_training_refuses_bad_options(train, capsys, arguments, cause):
    with pytest.raises(SystemExit):
        train(*arguments.split())
    assert cause in capsys.readouterr().err
