"""Streams, graphs, unchecked lengths and large shapes on a GPU."""

import math
import threading

import pytest
import torch
import torch.nn.functional as functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import oracle
import paths
import tilewise
from inputs import check_attention, laid_out, run_python

pytestmark = pytest.mark.gpu

SPLITS = pytest.mark.parametrize("splits", [1, 3])


def packed_problem(gpu):
    q, k, v = gpu.qkv(400, 900, batch=None, heads=4, kv_heads=2)
    return (q, k, v), {
        "q_offsets": gpu.offsets([100, 0, 300]),
        "k_offsets": gpu.offsets([500, 50, 350]),
        "key_lengths": gpu.integers([450, 50, 333]),
        "causal": True,
    }


@SPLITS
def test_a_graph_replays_on_new_values_and_lengths(gpu, splits):
    tensors, options = packed_problem(gpu)
    graph = torch.cuda.CUDAGraph()
    with paths.Path("cuda").forced(splits):
        tilewise.merge(tilewise.attention(*tensors, return_lse=True, **options))
        with torch.cuda.graph(graph):
            part = tilewise.attention(*tensors, return_lse=True, **options)
            merged = tilewise.merge(part)
    for q_lengths in ([100, 0, 300], [1, 398, 1], [250, 150, 0]):
        for tensor in tensors:
            tensor.copy_(gpu.normal(*tensor.shape))
        options["q_offsets"].copy_(gpu.offsets(q_lengths))
        graph.replay()
        expectation = oracle.Expectation(*tensors, **options)
        expectation.check(*part)
        expectation.check(*merged)


def test_the_first_use_may_be_inside_a_capture(tmp_path):
    program = """
        import torch, oracle, tilewise
        from inputs import Maker

        tensors = Maker("cuda", torch.bfloat16).qkv(200, 200)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = tilewise.attention(*tensors)
        graph.replay()
        oracle.Expectation(*(tensor.cpu() for tensor in tensors)).check(out.cpu())
    """
    run_python(program, TILEWISE_CACHE_DIR=str(tmp_path))
    assert any(tmp_path.rglob("*"))


@SPLITS
def test_work_follows_the_current_stream(gpu, splits):
    q, k, v = gpu.qkv(300, 900, heads=2)
    late_q, stream = torch.zeros_like(q), torch.cuda.Stream()
    with paths.Path("cuda").forced(splits):
        expected = tilewise.merge(tilewise.attention(q, k, v, return_lse=True))[0]
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(100_000_000)  # a launch on any other stream would read zeros
            late_q.copy_(q)
            out = tilewise.merge(tilewise.attention(late_q, k, v, return_lse=True))[0]
    torch.cuda.synchronize()
    assert torch.equal(out, expected)


def test_calls_on_two_streams_may_overlap(gpu):
    problems = [gpu.qkv(2048, 2048, batch=2, heads=8) for _ in range(2)]
    expected = [tilewise.attention(*tensors, causal=True) for tensors in problems]
    streams, outs = [torch.cuda.Stream() for _ in problems], []
    torch.cuda.synchronize()
    for turn in range(16):
        with torch.cuda.stream(streams[turn % 2]):
            outs.append(tilewise.attention(*problems[turn % 2], causal=True))
    torch.cuda.synchronize()
    assert all(torch.equal(out, expected[turn % 2]) for turn, out in enumerate(outs))


def test_a_thread_that_has_never_used_cuda(gpu, monkeypatch):
    tensors = gpu.qkv(200, 200)
    ready, outs = torch.empty_like(tensors[0]), []
    expected = tilewise.attention(*tensors)
    # Allocating in the thread would give it a context, which is what it must lack.
    library = tilewise._torch.LIBRARY._replace(
        empty=lambda like, shape, dtype: workspace if dtype == "float32" else ready
    )
    workspace = torch.empty(1 << 22, device="cuda")
    monkeypatch.setattr(tilewise._torch, "LIBRARY", library)
    thread = threading.Thread(target=lambda: outs.append(tilewise.attention(*tensors)))
    thread.start()
    thread.join()
    assert torch.equal(outs[0], expected)


@SPLITS
def test_no_call_waits_for_the_gpu(gpu, splits):
    tensors, options = packed_problem(gpu)
    with paths.Path("cuda").forced(splits):
        torch.cuda.set_sync_debug_mode("error")
        try:
            result = tilewise.merge(tilewise.attention(*tensors, return_lse=True, **options))
        finally:
            torch.cuda.set_sync_debug_mode("default")
    oracle.Expectation(*tensors, **options).check(*result)


@pytest.mark.sanitizer
@pytest.mark.parametrize("force", ["", "splits=3", "gather=1"])
def test_garbage_offsets_and_lengths_stay_inside_the_tensors(gpu, force):
    """The inputs lie between NaNs, so a read outside them shows, and so does an unwritten row."""
    q, k, v = (
        functional.pad(tensor, (0, 0, 0, 0, 512, 512), value=math.nan)[512:-512]
        for tensor in gpu.qkv(300, 400, batch=None, heads=2)
    )
    for q_offsets, k_offsets, key_lengths in [
        ([0, 100, 200, 2**31 - 1], [0, 500, 700, 900], [2**31 - 1, 5, 5]),
        ([-(2**31), 100, 200, 301], [-7, -3, 10, 401], [-1, 1000, 1000]),
        ([0, 250, 50, 300], [400, 300, 200, 100], [10, 10, 10]),
        ([0, 250, 50, 300], [0, 400, 0, 400], [400, 400, 400]),
    ]:
        with paths.Path("cuda", force).forced():
            out = tilewise.attention(
                q,
                k,
                v,
                q_offsets=gpu.integers(q_offsets),
                k_offsets=gpu.integers(k_offsets),
                key_lengths=gpu.integers(key_lengths),
            )
        assert out.isfinite().all(), (q_offsets, k_offsets, key_lengths)


def test_packed_rows_past_the_last_offset_are_zero(gpu):
    q, k, v = gpu.qkv(700, 400, batch=None, heads=2)
    offsets = {"q_offsets": gpu.offsets([100, 50]), "k_offsets": gpu.offsets([200, 70])}
    for path in paths.GPU_PATHS:
        with path.forced():
            out, _ = check_attention(q, k, v, **offsets)
        assert not out[150:].any()


def test_checking_mode_reports_bad_lengths(gpu, monkeypatch):
    monkeypatch.setenv("TILEWISE_CHECK", "1")
    tensors, options = packed_problem(gpu)
    check_attention(*tensors, **options)
    with pytest.raises(ValueError, match="q_offsets decreases from 100 to 50"):
        tilewise.attention(*tensors, **options | {"q_offsets": gpu.integers([0, 100, 50, 400])})
    with pytest.raises(ValueError, match=r"key_lengths\[1\] is 51"):
        tilewise.attention(*tensors, **options | {"key_lengths": gpu.integers([1, 51, 1])})


def test_wrong_devices_and_types_are_named(gpu):
    q, k, v = gpu.qkv(4, 4)
    with pytest.raises(ValueError, match="k is on device cpu; expected cuda:0"):
        tilewise.attention(q, k.cpu(), v)
    with pytest.raises(TypeError, match="q has dtype float64; expected float16, bfloat16, float32"):
        tilewise.attention(q.double(), k.double(), v.double())


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": (200, 30)}], ids=str)
@pytest.mark.parametrize(
    ("dim", "value_dim"), [(64, 64), (128, 128), (256, 256), (80, 80), (192, 128), (37, 37)]
)
def test_more_tiles_than_multiprocessors(gpu, dim, value_dim, options):
    shape = {"batch": 5, "heads": 12, "kv_heads": 4, "dim": dim, "value_dim": value_dim}
    q, k, v = gpu.qkv(1000, 1111, **shape)
    out, lse = tilewise.attention(q, k, v, return_lse=True, **options)
    for index in range(len(q)):
        own = slice(index, index + 1)
        oracle.Expectation(q[own], k[own], v[own], **options).check(out[own], lse[own])
    for _ in range(5):
        assert torch.equal(tilewise.attention(q, k, v, return_lse=True, **options)[0], out)


@pytest.mark.parametrize("gpu_path", paths.GPU_PATHS, ids=str)
def test_many_uneven_packed_sequences(gpu, gpu_path):
    lengths = [(index * 397) % 700 if index % 7 else 0 for index in range(40)]
    offsets = gpu.offsets(lengths)
    tensors = gpu.qkv(sum(lengths), sum(lengths), batch=None, heads=8, kv_heads=2, dim=128)
    with gpu_path.forced():
        check_attention(*tensors, q_offsets=offsets, k_offsets=offsets, causal=True)


def test_one_query_over_many_keys(gpu):
    tensors = gpu.qkv(1, 20_000, batch=2, heads=8, kv_heads=2, dim=128)
    check_attention(*tensors, key_lengths=gpu.integers([20_000, 777]), causal=True)


def test_131072_tokens_in_almost_no_extra_memory(gpu):
    length = 131_072
    q, k, v = gpu.qkv(length, length, heads=32, dim=128)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = tilewise.attention(q, k, v, causal=True)
    extra = torch.cuda.max_memory_allocated() - before - out.nbytes
    assert extra < 0.01 * sum(tensor.nbytes for tensor in (q, k, v, out))
    assert out.isfinite().all()
    for head, end in [(0, 8), (5, 4100), (13, 65_540), (22, 100_001), (31, length)]:
        rows, heads = slice(end - 8, end), slice(head, head + 1)
        own = q[:, rows, heads], k[:, :end, heads], v[:, :end, heads]
        oracle.Expectation(*own, causal=True).check(out[:, rows, heads])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=paths.name_of)
@pytest.mark.parametrize("outliers", [0, 0.001])
def test_error_is_at_most_a_quarter_above_cudnn(gpu, dtype, outliers):
    def draw():
        shape = (1, 4096, 4, 128)
        base, extra = (gpu.normal(*shape, dtype=torch.float32) for _ in range(2))
        return (base + 10 * extra * gpu.coin(*shape, probability=outliers)).to(dtype)

    tensors = draw(), draw(), draw()
    exact = torch.cat(
        [oracle.attention(*(x[:, :, [head]] for x in tensors))[0] for head in range(4)], dim=2
    )
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        peer = functional.scaled_dot_product_attention(*(x.transpose(1, 2) for x in tensors))
    error = oracle.relative_error(tilewise.attention(*tensors), exact)
    assert error <= 1.25 * oracle.relative_error(peer.transpose(1, 2), exact)


@pytest.mark.sanitizer
@pytest.mark.parametrize(
    ("force", "dim", "layout", "with_features"),
    [
        ("", 64, "contiguous", False),
        ("", 128, "heads_first", False),
        ("", 256, "contiguous", False),
        ("", 37, "odd_start", False),
        ("splits=3,pack=1", 128, "contiguous", False),
        ("", 64, "contiguous", True),
    ],
)
def test_ragged_edges(gpu, force, dim, layout, with_features):
    tensors = gpu.qkv(201, 333, batch=2, heads=6, kv_heads=2, dim=dim)
    options = {"causal": True, "key_lengths": gpu.integers([333, 150])}
    if with_features:
        options |= {
            "bias": gpu.normal(6, 201, 333),
            "mask": gpu.coin(2, 1, 201, 333),
            "alibi_slopes": gpu.normal(6).abs() / 8,
            "sinks": gpu.normal(6),
            "softcap": 5.0,
        }
    with paths.Path("cuda", force).forced():
        result = tilewise.attention(
            *(laid_out(tensor, layout) for tensor in tensors), return_lse=True, **options
        )
    # The oracle runs on the CPU here: under a sanitizer, its own GPU kernels would take the time.
    on_cpu = {name: x.cpu() if torch.is_tensor(x) else x for name, x in options.items()}
    expectation = oracle.Expectation(*(tensor.cpu() for tensor in tensors), **on_cpu)
    for out, lse in (result, tilewise.merge(result)):
        expectation.check(out.cpu(), lse.cpu())
