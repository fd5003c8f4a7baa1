"""`tilewise explain`, against counts made by brute force."""

import re

import numpy as np
import pytest

import paths
from tilewise import _core

UNBOUNDED = (None, None)


def explain(lengths, *features, arch="sm_90", dim=128, heads=(6, 2), page_size=0, **band):
    kind = _core.KernelSet(arch, "bfloat16", dim, dim, features, page_size)
    return _core.explain(kind, 3, lengths, heads, False, band.get("window", UNBOUNDED))


def visible(lengths, window):
    queries, keys = lengths
    distance = np.arange(keys) - np.arange(keys - queries, keys)[:, None]
    left, right = (np.inf if side is None else side for side in window)
    return (distance >= -left) & (distance <= right)


def tiles_with_a_visible_pair(pairs, tiles):
    rows = pairs.T if tiles.rows_are_keys else pairs.repeat(tiles.packed_heads, axis=0)
    before = tiles.rows_left_out
    padded = np.pad(
        rows, [(before, -(before + len(rows)) % tiles.rows), (0, -rows.shape[1] % tiles.columns)]
    )
    return padded.reshape(tiles.down, tiles.rows, tiles.across, tiles.columns).any(axis=(1, 3))


@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_90"])
@pytest.mark.parametrize("window", [UNBOUNDED, (None, 0), (300, 0), (70, 500)])
@pytest.mark.parametrize("lengths", [(1000, 1000), (40, 2500), (1500, 700), (16500, 100)])
@pytest.mark.parametrize("dim", [64, 128])
def test_it_counts_just_the_tiles_that_hold_a_visible_pair(monkeypatch, arch, lengths, window, dim):
    monkeypatch.setenv("TILEWISE_FORCE", "fused=0")
    found = explain(lengths, "backward", arch=arch, dim=dim, window=window)
    pairs = visible(lengths, window)
    assert found.visible_pairs == 3 * 6 * pairs.sum()
    kernels = [kernel for kernel in (*found.forward, *found.backward) if kernel.tiles.rows]
    assert len(kernels) >= 3
    for kernel in kernels:
        tiles = kernel.tiles
        needed = tiles_with_a_visible_pair(pairs, tiles)
        strips = 3 * 6 // tiles.packed_heads
        assert tiles.full + tiles.masked == strips * needed.sum()
        assert tiles.skipped == strips * (~needed).sum()
        drawn = [[walk.visits(x) for x in range(tiles.across)] for walk in tiles.map]
        lines = np.split(needed, range(tiles.map_step, tiles.down, tiles.map_step))
        assert drawn == [line.any(axis=0).tolist() for line in lines]
        assert 0 < kernel.shared_bytes <= found.hardware.shared_bytes
        assert kernel.requested_bytes >= kernel.distinct_bytes / 2


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize(
    ("lengths", "features", "page_size"),
    [
        ((4096, 4096), ["backward", "dropout"], 0),
        ((1024, 1024), ["backward", "mask"], 0),
        ((1, 16384), [], 0),
        ((1, 16384), ["float8"], 16),
        ((48, 16384), [], 16),
        ((4096, 4096), ["softcap"], 16),
    ],
)
def test_it_names_kernels_that_precompile_builds(arch, lengths, features, page_size):
    found = explain(lengths, *features, arch=arch, heads=(8, 2), page_size=page_size)
    built = _core.kernel_names(_core.KernelSet(arch, "bfloat16", 128, 128, features, page_size))
    assert {kernel.name for kernel in (*found.forward, *found.backward)} <= set(built)


def test_it_follows_the_planners_overrides(monkeypatch):
    monkeypatch.setenv("TILEWISE_FORCE", "tile_keys=64,splits=3")
    attends, joins = explain((4096, 4096)).forward
    assert (attends.tiles.columns, attends.key_parts) == (64, 3)
    rows = 3 * 6 * 4096
    assert joins.distinct_bytes == rows * (3 * (128 + 2) * 4 + 128 * 2)


@pytest.mark.parametrize(
    "path", [*paths.GPU_PATHS, *paths.BACKWARD_GPU_PATHS, *paths.PAGED_GPU_PATHS], ids=str
)
def test_every_path_that_gpu_tests_force_can_be_planned(path):
    with path.forced(splits=2):
        assert explain((300, 300), "backward", dim=64).backward


def test_bytes_and_flops_of_full_attention(monkeypatch):
    monkeypatch.setenv("TILEWISE_FORCE", "tile_keys=128,warpgroups=2")
    found = explain((4096, 4096), "backward")
    (forward,) = found.forward
    q, k = (3 * heads * 4096 * 128 * 2 for heads in (6, 2))
    state = 3 * 6 * 4096 * (8 + 128)
    assert forward.distinct_bytes == 2 * q + 2 * k + state
    # Each tile of rows, of each head of a group, loads all of K and V.
    assert forward.requested_bytes == 2 * q + 2 * k * 3 * 4096 // 128 + state
    assert forward.flops == found.visible_pairs * 4 * 128
    assert sum(kernel.flops for kernel in found.backward) >= found.visible_pairs * 10 * 128


@pytest.mark.parametrize(("feature", "element_bytes"), [("sinks", 2), ("float8", 1)])
def test_decode_reads_each_key_once_and_only_inside_the_window(feature, element_bytes):
    attends, joins = explain((1, 2**20), feature, page_size=16, window=(2**18 - 1, 0)).forward
    cache = 3 * 2 * 2**18 * 2 * 128 * element_bytes
    assert cache < attends.distinct_bytes <= attends.requested_bytes < 1.01 * cache
    assert attends.key_parts > 1
    assert 0 < joins.distinct_bytes < 0.01 * cache


@pytest.mark.parametrize("heads", [16, 128])
def test_latent_values_are_no_further_bytes(heads):
    kind = _core.KernelSet("sm_90", "bfloat16", 576, 512, ["latent"], 16)
    attends = _core.explain(kind, 64, (1, 4096), (heads, 1), False, UNBOUNDED).forward[0]
    assert 1 < attends.distinct_bytes / (64 * 4096 * 576 * 2) < 1.4


@pytest.fixture
def run(tilewise_command):
    return lambda options: tilewise_command("explain", *options.split())


@pytest.mark.parametrize(
    ("options", "floor"),
    [
        ("--length 8192", "1.11 ms, set by arithmetic"),
        ("--length 8192 --tflops 500", "2.20 ms, set by arithmetic"),
        ("--length 8192 --features quantize", "556 µs, set by arithmetic"),
        ("--length 8192 --queries 1 --batch 64 --bandwidth 1000", "8.59 ms, set by memory"),
    ],
)
def test_the_floor(run, options, floor):
    assert floor in run(f"--arch sm_90 {options}").stdout


def test_standard_attention_writes_16_bits_from_fp8(run):
    # A key, 2^20 FP8 queries and their outputs of 128 columns, and four passes over the scores.
    output = run("--arch sm_90 --length 1 --queries 1048576 --heads 1 --dtype float8_e4m3fn").stdout
    assert f"{2**20 * (128 + 256 + 4 * 2) / 1e6:.0f} MB at least for standard" in output


def test_forward_says_when_it_saves_its_state(run):
    assert "Forward, saving the state" in run("--arch sm_90 --length 512 --pass both").stdout
    assert "saving" not in run("--arch sm_90 --length 512").stdout


def test_repeated_features_add_up(run):
    output = run("--arch sm_90 --length 512 --features softcap --features bias,mask").stdout
    assert re.search("tilewise_forward_.*softcap.*bias.*mask", output, re.IGNORECASE)
    assert "skips them" not in output


def test_an_unknown_card_has_a_floor_only_if_its_rates_are_given(run):
    assert "give --tflops and --bandwidth" in run("--arch sm_87 --length 512").stdout
    output = run("--arch sm_87 --length 512 --tflops 0.4 --bandwidth 200").stdout
    assert "0.400 TFLOP/s and 200 GB/s, as given" in output
    assert "set by" in output


def test_the_map(run, monkeypatch):
    monkeypatch.setenv("TILEWISE_FORCE", "tile_keys=128,warpgroups=2")
    output = run("--arch sm_90 --length 640 --causal --window 256 --map").stdout
    assert re.findall(r"^ +([#+.]+) *$", output, re.MULTILINE) == [
        "+....",
        "#+...",
        "+#+..",
        ".+#+.",
        "..+#+",
    ]


def test_a_large_map_is_scaled_down(run):
    output = run("--arch sm_90 --length 1000000 --causal --map --pass backward").stdout
    lines = re.findall(r"^ +([#+.]+) *$", output, re.MULTILINE)
    assert 32 < len(lines) <= 64
    assert "keys down, queries across" in output
    assert (lines[0][2], lines[-1][0]) == ("#", ".")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--arch cpu", "choose from sm_80, sm_86"),
        ("--arch sm_99", "--arch is 'sm_99'"),
        ("--length 2000000000 --queries 1 --page-size 16", "expected at most 1073741823"),
        ("--heads 6 --kv-heads 4", "4"),
        ("--dim 64,128", "or two as in 192:128"),
        ("--dim 600", "need --page-size"),
        ("--tflops nan", "expected a positive number"),
        ("--window -1", "--window is '-1'"),
        ("--window 1:2:3", "LEFT:RIGHT"),
        ("--features block_mask", "choose from"),
        ("--features deterministic", "needs the backward pass"),
        ("--features batch_invariant", "needs --page-size"),
        ("--page-size 16 --pass both", "no backward pass"),
        ("--arch sm_80 --features quantize", "FP8 products need sm_90"),
        ("--batch 2000000000 --heads 2000000000", "elements"),
    ],
)
def test_bad_options(run, options, cause):
    result = run(f"--arch sm_90 --length 100 {options}")
    assert (result.returncode, result.stdout) == (1, "")
    assert cause in result.stderr


def test_without_an_architecture_it_takes_the_gpus_or_asks_for_one(run):
    has_gpu = any(part.name == "cuda:0" and part.available for part in _core.components())
    result = run("--length 100")
    assert "multiprocessors" in result.stdout if has_gpu else "give --arch" in result.stderr
