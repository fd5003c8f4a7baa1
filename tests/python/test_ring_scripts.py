"""The example and the benchmark of ring attention."""

import re
from functools import partial

import pytest
import torch

import tilewise
from inputs import run_python
from scripts import REPOSITORY, load_script, run_script

EXAMPLE = "examples/ring_attention.py"


def test_the_example_under_torchrun_trains_as_one_process_does(monkeypatch, capsys):
    launch = "--nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    arguments = *launch.split(), "--local-addr", "127.0.0.1", REPOSITORY / EXAMPLE
    torchrun = "from torch.distributed.run import main; main()"
    environment = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    output = run_python(torchrun, *arguments, "--length", 64, "--steps", 4, **environment)

    train = load_script(EXAMPLE)["train"]
    alone = {"ring_attention": tilewise.attention, "shard": lambda x: x}
    for name, function in alone.items():
        monkeypatch.setitem(train.__globals__, name, function)
    monkeypatch.setattr(torch.nn.parallel, "DistributedDataParallel", lambda model: model)
    for name, result in {"all_reduce": None, "get_rank": 0, "get_world_size": 1}.items():
        monkeypatch.setattr(torch.distributed, name, partial(lambda x, *_: x, result))
    train(64, 4, torch.device("cpu"))

    losses, expected = (
        [float(loss) for loss in re.findall(r"loss (\S+)", text)]
        for text in (output, capsys.readouterr().out)
    )
    assert losses == pytest.approx(expected, abs=1e-4)
    assert losses[3] < losses[0]


def test_the_example_asks_for_torchrun(capsys):
    with pytest.raises(SystemExit):
        run_script(EXAMPLE)
    assert "start it with torchrun" in capsys.readouterr().err


def test_the_benchmark_runs_every_step_and_counts_its_bytes(capsys):
    before = tilewise._core.call_count()
    run_script("bench/ring.py", "--device", "cpu", "--tokens", 256, "--rounds", 2)
    output = capsys.readouterr().out
    # Two passes of eight steps, once to warm up and then in each round.
    assert tilewise._core.call_count() - before == 2 * 8 * 3
    # A rank's keys and values are 16 KiB, and their gradients twice that; each makes seven moves.
    assert re.search(r"forward: .* sends 112 KiB\n.*\n  InfiniBand at 50 GB/s: 2.29 µs", output)
    assert re.search(r"backward: .* sends 336 KiB\n  NVLink at 450 GB/s: 0.765 µs", output)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--tokens 100", "a multiple of 2 x ranks"),
        ("--ranks 0", "--ranks must be positive"),
        ("--rank 8", "expected 0 to 7"),
        ("--kv-heads 3", "a divisor of --heads"),
    ],
)
def test_the_benchmark_refuses_bad_options(capsys, arguments, cause):
    with pytest.raises(SystemExit):
        run_script("bench/ring.py", *arguments.split())
    assert cause in capsys.readouterr().err
