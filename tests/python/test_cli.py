"""The commands, run as a user runs them."""

import importlib
import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest

import tilewise
from tilewise import _core

needs_nvrtc = pytest.mark.skipif(
    not any(part.name == "nvrtc" and part.available for part in _core.components()),
    reason="NVRTC is not installed",
)
SMALL = ("bench", "--device", "cpu", "--length", "96", "--heads", "2")


@pytest.fixture
def run(tilewise_command, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    return tilewise_command


@pytest.fixture
def bench_module(monkeypatch):
    """Needs PyTorch, and takes the waiting out of the rounds."""
    pytest.importorskip("torch")
    from tilewise._cli.bench import run, timing

    monkeypatch.setattr(timing, "REST_SECONDS", 0)
    monkeypatch.setattr(timing, "ROUND_SECONDS", 0)
    return run


def without_torch(*arguments, **environment):
    program = "import runpy, sys; sys.modules['torch'] = None; runpy.run_module('tilewise')"
    command = [sys.executable, "-c", program, *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def assert_refused(result, cause):
    assert result.returncode == 1
    assert result.stdout == ""
    (line,) = result.stderr.splitlines()
    assert line.startswith("Error: ")
    assert cause in line


def test_info_needs_no_pytorch(tmp_path):
    result = without_torch("info", TILEWISE_CACHE_DIR=str(tmp_path))
    assert result.returncode == 0, result.stderr
    assert f"tilewise {tilewise.__version__}" in result.stdout
    assert f"Kernel cache: {tmp_path}" in result.stdout
    for part in _core.components():
        status = "(in use|available)" if part.available else "unavailable"
        detail = re.escape(part.detail.partition(" ")[0])
        assert re.search(rf"{re.escape(part.name)} +{status} +{detail}", result.stdout)


def test_bench_says_that_it_needs_pytorch():
    assert_refused(without_torch("bench"), "needs PyTorch")


@pytest.fixture
def small_kernels_only(monkeypatch, tmp_path):
    """A forward kernel takes seconds to compile, and test_kernel_builds.py covers those."""
    names = _core.kernel_names
    monkeypatch.setattr(_core, "kernel_names", lambda s: [n for n in names(s) if "merge" in n])
    monkeypatch.setenv("TILEWISE_CACHE_DIR", str(tmp_path))


@needs_nvrtc
@pytest.mark.usefixtures("small_kernels_only")
def test_precompile_fills_the_cache_once(run, tmp_path):
    arguments = "precompile", "--arch", "sm_90", "--dim", "64,192:128", "--features", "bias,sinks"
    first, second = run(*arguments), run(*arguments)
    count = sum(path.is_file() for path in tmp_path.rglob("*"))
    assert count > 0
    assert f"{count} compiled, 0 already" in first.stdout
    assert f"0 compiled, {count} already" in second.stdout


@needs_nvrtc
@pytest.mark.usefixtures("small_kernels_only")
def test_precompile_notices_a_cache_that_the_library_will_not_use(run, tmp_path):
    tmp_path.chmod(0o777)
    assert_refused(run("precompile", "--arch", "sm_90"), "did not keep")


@pytest.fixture
def kernels_for(run, monkeypatch, tmp_path):
    """The names of the kernels that these options would compile."""
    command, asked = importlib.import_module("tilewise._cli.precompile"), []
    monkeypatch.setattr(command, "_compile", lambda kernels: asked.append(set(kernels)) or 0)
    monkeypatch.setenv("TILEWISE_CACHE_DIR", str(tmp_path))

    def names(options):
        result = run("precompile", "--arch", "sm_90", "--dim", "64", *options.split())
        assert result.returncode == 0, result.stderr
        return asked.pop()

    return names


@pytest.mark.parametrize(
    ("base", "addition", "word"),
    [
        ("", "--backward", "backward"),
        ("--backward", "--features dropout", "Dropout"),
        ("", "--page-size 16", "decode"),
        ("--page-size 16", "--features tree_mask", "TreeMask"),
        ("--page-size 16", "--features float8", "KeyScale"),
        ("--page-size 16 --dim 576:512", "--features latent", "decode"),
        ("--dtype float32", "--features tf32", "forward"),
        ("", "--features quantize", "quantize"),
        ("--dtype bfloat16", "--dtype bfloat16,float8_e4m3fn", "ValueScale"),
        ("--arch sm_80", "--backward", "backward"),
        ("--arch sm_120", "--dim 64,512", "512"),
    ],
)
def test_each_option_of_precompile_adds_its_kernels(kernels_for, base, addition, word):
    before, after = kernels_for(base), kernels_for(f"{base} {addition}")
    assert before < after
    assert any(word in name for name in after - before), after - before


def test_precompile_applies_each_option_where_it_can(kernels_for):
    mixed = "--dtype bfloat16,float32 --dim 64,512 --backward --features tf32 --features quantize"
    parts = [
        "--dtype bfloat16 --dim 64,512 --backward",
        "--dtype bfloat16 --features quantize",
        "--dtype float32 --dim 64,512 --backward --features tf32",
    ]
    assert kernels_for(mixed) == set().union(*map(kernels_for, parts))


def test_precompile_refuses_a_cache_that_it_cannot_write(tmp_path):
    (tmp_path / "file").touch()
    folder = str(tmp_path / "file" / "cache")
    result = without_torch("precompile", "--arch", "sm_90", TILEWISE_CACHE_DIR=folder)
    assert_refused(result, "cannot write the kernel cache")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--arch sm_35", "sm_35"),
        ("--arch sm_90 --dtype float64", "--dtype is 'float64'"),
        ("--arch sm_90 --dim 64,big", "--dim is 'big'"),
        ("--arch sm_90 --dim 64:", "--dim is '64:'"),
        ("--arch sm_90 --dim 576:512", "above 512 need --page-size"),
        ("--arch sm_90 --dim 640:512 --page-size 16", "640"),
        ("--arch sm_90 --page-size 0", "--page-size is '0'"),
        ("--arch sm_90 --features latent", "latent needs --page-size"),
        ("--arch sm_90 --features latent --page-size 16 --dim 64:128", "V no wider than K"),
        ("--arch sm_90 --features bias,float8 --page-size 16", "bias does not go with --page-size"),
        ("--arch sm_90 --features tf32", "tf32 needs --dtype float32"),
        ("--arch sm_90 --features quantize --dtype float32", "needs --dtype float16 or bfloat16"),
        ("--arch sm_90 --features quantize --dim 512", "up to 256"),
        ("--arch sm_90 --dtype float8_e4m3fn --backward", "FP8 has no backward"),
        ("--arch sm_80 --dtype float8_e4m3fn", "need sm_90"),
        ("--arch sm_120 --features quantize", "need sm_90"),
        ("--arch sm_90 --features bias,magic", "--features is 'magic'"),
    ],
)
def test_precompile_refuses_bad_options(run, arguments, cause):
    assert_refused(run("precompile", *arguments.split()), cause)


@pytest.mark.usefixtures("bench_module")
def test_bench_reports_the_same_figures_as_text_and_json(run, tmp_path):
    calls_before = _core.call_count()
    result = run(*SMALL, "--dim", "32", "--kv-heads", "1", "--causal", "--json", "out.json")
    assert (result.returncode, result.stderr) == (0, "")
    assert _core.call_count() > calls_before
    assert "B1 N96 H2/1 d32 causal float32" in result.stdout

    (section,) = json.loads((tmp_path / "out.json").read_text())["sections"]
    (case,) = section["cases"]
    assert list(case["contenders"]) == ["tilewise", "sdpa", "standard"]
    ours, _, standard = case["contenders"].values()
    assert ours["error"] < 1e-5
    assert ours["speed_up"] == pytest.approx(standard["seconds"] / ours["seconds"])
    assert ours["rate"] == pytest.approx(2 * 2 * 96**2 * 32 / ours["seconds"] / 1e12)
    assert section["speed_up_over"]["standard"]["minimum"] == ours["speed_up"]
    assert re.search(rf"tilewise .* {ours['error']:.1e} +{ours['speed_up']:.2f}x", result.stdout)


@pytest.mark.usefixtures("bench_module")
def test_bench_gives_each_pass_a_section(run, tmp_path):
    result = run(*SMALL, "--dim", "32", "--pass", "both", "--json", "out.json")
    assert (result.returncode, result.stderr) == (0, "")
    assert "B1 N96 H2 d32 backward float32" in result.stdout
    sections = json.loads((tmp_path / "out.json").read_text())["sections"]
    forward, backward = (section["cases"][0]["contenders"]["tilewise"] for section in sections)
    work = [outcome["rate"] * outcome["seconds"] for outcome in (forward, backward)]
    assert work[1] == pytest.approx(2.5 * work[0])
    assert [0 < error < 1e-5 for error in backward["gradient_errors"]] == [True] * 3


@pytest.mark.usefixtures("bench_module")
def test_bench_shows_what_cannot_fit_or_run_and_still_plots(run, tmp_path):
    pytest.importorskip("matplotlib")
    result = run(*SMALL, "--length", "32,2000000000", "--dim", "520", "--plot", "out.svg")
    assert (result.returncode, result.stderr) == (0, "")
    for output in (result.stdout, (tmp_path / "out.svg").read_text()):
        assert re.search("tilewise:? +unsupported", output)
        assert re.search("standard:? +out of memory", output)


@pytest.mark.usefixtures("bench_module")
def test_bench_fails_when_tilewise_does(run, monkeypatch):
    monkeypatch.setattr(tilewise, "attention", lambda q, *_, **__: q * float("nan"))
    result = run(*SMALL)
    assert result.returncode == 1
    assert "tilewise failed on B1 N96" in result.stderr
    assert re.search(r"standard +[\d.]+ ", result.stdout)


@pytest.mark.usefixtures("bench_module")
def test_bench_runs_on_captured_inputs(run, tmp_path):
    # With Q = 0 and V = 1 every output is exactly 1, which no random input gives.
    zeros = np.zeros((8, 3, 16), np.float16)
    np.savez(tmp_path / "in.npz", q=zeros, k=zeros, v=zeros + 1)
    result = run(*SMALL, "--length", "64", "--inputs", "in.npz", "--contenders", "tilewise")
    assert "N64 H2 d16" in result.stdout
    assert "0.0e+00" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--set nothing", "choose from dense"),
        ("--set cpu --length 64", "--set brings its own shapes"),
        ("--pass sideways", "--pass is 'sideways'"),
        ("--set decode --device cpu --pass backward", "decode has no backward pass"),
        ("--set paged-prefill --device cpu --pass backward", "paged attention has no backward"),
        ("--set fp8 --device cpu --pass backward", "FP8 has no backward"),
        ("--length 0", "--length is '0'"),
        ("--length 2k", "--length is '2k'"),
        ("--heads 8 --kv-heads 3", "does not divide 8"),
        ("--dtype int8", "--dtype is 'int8'"),
        ("--device tpu", "--device is 'tpu'"),
        ("--device cuda:99", "cuda:99"),
        ("--contenders tilewise,nobody", "'nobody'"),
        ("--device cpu --contenders cudnn", "does not run on cpu"),
        ("--json missing/out.json", "cannot write missing/out.json"),
        ("--json .", "cannot write ."),
        ("--plot missing/out.png", "cannot write missing/out.png"),
        ("--plot out.doc", "choose from .png"),
        ("--inputs missing.npz", "cannot read missing.npz"),
        ("--inputs text.npz", "is not an .npz file"),
        ("--inputs flat.npz", "has shapes (4,)"),
        ("--inputs nan.npz", "not finite"),
        ("--inputs d16.npz --set cpu", "head dimension 16"),
    ],
)
def test_bench_refuses_bad_options_before_measuring(
    run, bench_module, monkeypatch, tmp_path, arguments, cause
):
    monkeypatch.setattr(bench_module, "measure", lambda *_, **__: pytest.fail("it measured"))
    (tmp_path / "text.npz").write_text("q, k and v")
    arrays = {"flat": np.ones(4), "nan": np.full((2, 2, 2), np.nan), "d16": np.ones((2, 2, 16))}
    for name, array in arrays.items():
        np.savez(tmp_path / name, q=array, k=array, v=array)
    assert_refused(run("bench", *arguments.split()), cause)


@pytest.mark.usefixtures("bench_module")
def test_a_refused_run_keeps_earlier_results(run, tmp_path):
    (tmp_path / "out.json").write_text("earlier")
    assert_refused(run("bench", "--json", "out.json", "--device", "tpu"), "tpu")
    assert (tmp_path / "out.json").read_text() == "earlier"
