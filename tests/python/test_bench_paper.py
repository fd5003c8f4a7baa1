"""bench/paper.py, on the CPU and at small sizes."""

import importlib
import json
import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from scripts import REPOSITORY, load_script, run_script, save_tiny_model
from tilewise._cli.bench import machine, memory, timing
from tilewise._cli.errors import CommandError

transformers = pytest.importorskip("transformers")


@pytest.fixture
def claim(monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY / "bench")
    return lambda name: importlib.import_module(f"claims.{name}")


@pytest.fixture
def paper(monkeypatch, tmp_path):
    monkeypatch.setattr(machine, "named_device", lambda name: torch.device("cpu"))
    monkeypatch.setattr(timing, "REST_SECONDS", 0)

    def run(*arguments):
        run_script("bench/paper.py", *arguments, "--json", tmp_path / "claim.json")
        return json.loads((tmp_path / "claim.json").read_text())

    return run


def test_a_layers_time_is_that_of_both_passes(claim, paper, monkeypatch):
    layer = claim("layer")
    monkeypatch.setattr(layer, "LAYER", replace(layer.LAYER, batch=1, length=64))
    rows = paper("layer")["contenders"]
    ours = rows["tilewise"]
    assert ours["seconds"] == ours["forward"]["seconds"] + ours["backward"]["seconds"]
    assert ours["speed_up"] == rows["standard"]["seconds"] / ours["seconds"]
    assert len(ours["backward"]["gradient_errors"]) == 3


def profiler_report(*launches):
    lines = ["==PROF== Connected", '"ID","Kernel Name","Metric Name","Metric Unit","Metric Value"']
    for index, (kernel, *counts) in enumerate(launches):
        for metric, count in zip(("read", "write"), counts, strict=True):
            lines.append(f'"{index}","{kernel}","dram__bytes_{metric}.sum","byte","{count}"')
    return "\n".join(lines)


@pytest.fixture
def count_traffic(claim, monkeypatch):
    """Counts two contenders' traffic with a profiler that writes the given report."""

    def count(report, status=0):
        def profile(command, check):
            Path(command[command.index("--log-file") + 1]).write_text(report)
            return SimpleNamespace(returncode=status)

        traffic = claim("traffic")
        monkeypatch.setattr(traffic, "shutil", SimpleNamespace(which=str))
        monkeypatch.setattr(traffic, "subprocess", SimpleNamespace(run=profile))
        return traffic.count(claim("layer").LAYER, ["first", "second"], torch.device("cuda"))

    return count


MARKER = "at::cuda::spin_kernel(long)", "7", "7"


def test_traffic_is_shared_out_among_the_contenders(count_traffic):
    twice = "gemm<64, 64>", "4,294,967,296", "512"
    steps = count_traffic(profiler_report(MARKER, ("fused", "1,024", "0"), MARKER, twice, twice))
    assert [(k.name, k.read, k.written) for k in steps["first"]] == [("fused", 1024, 0)]
    assert [k.read + k.written for k in steps["second"]] == [2**32 + 512] * 2


@pytest.mark.parametrize(
    ("report", "status"),
    [
        ("==WARNING== No kernels were profiled.", 0),
        (profiler_report(MARKER, ("a", "1", "1")), 0),
        (profiler_report(MARKER, ("a", "1", "1"), MARKER), 0),
        (profiler_report(MARKER, ("a", "1", "1"), MARKER, ("b", "n/a", "1")), 0),
        (profiler_report(MARKER, ("a", "1", "1"), MARKER, ("b", "1", "1")), 9),
    ],
    ids=["empty", "one step", "empty step", "no value", "crashed"],
)
def test_an_incomplete_profile_is_an_error_that_shows_it(count_traffic, report, status):
    with pytest.raises(CommandError, match="no count for each step") as error:
        count_traffic(report, status)
    assert report in str(error.value)


def test_explained_bytes_are_set_against_measured_ones(claim, monkeypatch, capsys):
    traffic = claim("traffic")
    monkeypatch.setattr(machine, "named_device", torch.device)
    monkeypatch.setattr(traffic, "count", lambda *_: {"tilewise": [traffic.Kernel("", 2e9, 1e9)]})
    main = load_script("bench/explained_bytes.py")["main"]
    monkeypatch.setitem(main.__globals__, "FIRST_GPU", "sm_90")
    monkeypatch.setattr("sys.argv", ["explained_bytes.py"])
    main()
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 3
    requested, distinct, measured = map(float, re.findall(r"(\S+) GB", lines[0]))
    # In units of one tensor: forward moves 4, and backward 4, 10 and 3 in its three kernels.
    # The guard bits are half of one, which is written and read.
    assert distinct == pytest.approx(22 * 2**27 / 1e9, rel=0.02)
    assert f"absorbs {1 - measured / requested:.0%}" in lines[0]


def test_memory_is_followed_until_standard_attention_runs_out(claim, paper, monkeypatch, tmp_path):
    pytest.importorskip("matplotlib")
    if memory.peak_bytes(lambda: None, torch.device("cpu")) is None:
        pytest.skip("this kernel cannot reset a process's high-water mark")
    growth = claim("memory_growth")
    monkeypatch.setattr(growth, "SHAPE", replace(growth.SHAPE, length=64, dtype="float32"))
    monkeypatch.setattr(growth, "LENGTHS", [256, 512, 1024])
    monkeypatch.setattr(memory, "free_bytes", lambda device: 2**27)
    curves = paper("memory", "--plot", tmp_path / "memory.png")["contenders"]
    ours, standard = curves["tilewise"], curves["standard"]
    assert (ours["out_of_memory_at"], standard["out_of_memory_at"]) == (None, 1024)
    assert ours["peak_bytes"]["1024"] < standard["peak_bytes"]["512"]
    assert (tmp_path / "memory.png").read_bytes().startswith(b"\x89PNG")


def test_training_goes_on_after_a_contender_runs_out_of_memory(claim, paper, monkeypatch):
    training = claim("training")
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 50}
    small = {
        name: (model_class, type(config)(**sizes, use_cache=False), [(2, 16), (1, 32)])
        for name, (model_class, config, _) in training.MODELS.items()
    }
    turn = training._turn

    def eager_lacks_room_for_long_text(name, model, optimizer, token_ids):
        if name == "eager" and token_ids.shape[1] == 32:
            raise torch.OutOfMemoryError
        return turn(name, model, optimizer, token_ids)

    monkeypatch.setattr(training, "MODELS", small)
    monkeypatch.setattr(training, "ROUNDS", 1)
    monkeypatch.setattr(training, "_turn", eager_lacks_room_for_long_text)
    monkeypatch.setattr(training, "_release_memory", lambda: None)
    jobs = paper("training")["jobs"]
    assert [job["eager"]["status"] for job in jobs] == ["ok", "out of memory"] * 2
    for job in jobs:
        assert job["tilewise"]["kernel_calls"] >= 2
        assert job["sdpa"]["kernel_calls"] == 0
        assert job["tilewise"]["tokens_a_second"] == 32 / job["tilewise"]["seconds"]


@pytest.fixture
def fine_tune(claim, paper, monkeypatch, tmp_path):
    monkeypatch.setattr(claim("fine_tuning"), "STEPS", 4)
    # Every step then sees the same tokens, so its loss can be compared with the first one's.
    (tmp_path / "text.md").write_text("word " * 200)
    monkeypatch.setattr(claim("fine_tuning"), "MANUAL", tmp_path)
    return lambda: paper("fine-tuning", "--model", save_tiny_model(tmp_path / "model", "gpt2"))


def test_fine_tuning_follows_eager_attention(fine_tune):
    record = fine_tune()
    assert record["largest_relative_difference"] < 1e-4
    assert record["tilewise"]["kernel_calls"] >= 4 * 3
    assert record["tilewise"]["losses"][-1] < record["tilewise"]["losses"][0]


def test_fine_tuning_fails_with_wrong_attention_and_keeps_its_figures(
    fine_tune, monkeypatch, tmp_path
):
    functions = transformers.AttentionInterface._global_mapping
    right = functions["tilewise"]
    monkeypatch.setitem(functions, "tilewise", lambda *a, **k: (50 * right(*a, **k)[0], None))
    with pytest.raises(CommandError, match="differ by more than 1%"):
        fine_tune()
    assert json.loads((tmp_path / "claim.json").read_text())["largest_relative_difference"] > 0.01
