"""Backward on a GPU: streams, graphs, unchecked lengths, large shapes and cuDNN's error."""

import math

import pytest
import torch
import torch.nn.functional as functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import gradient_oracle
import oracle
import paths
import tilewise
from inputs import laid_out
from training import assert_same_bits, for_oracle, gradients, named, random_d_lse, random_d_out

pytestmark = pytest.mark.gpu


def packed_problem(gpu):
    arguments = named(
        gpu.qkv(400, 900, batch=None, heads=4, kv_heads=2),
        q_offsets=gpu.offsets([100, 0, 300]),
        k_offsets=gpu.offsets([500, 50, 350]),
        key_lengths=gpu.integers([450, 50, 333]),
        causal=True,
    )
    return arguments, random_d_out(gpu, arguments)


@pytest.mark.parametrize("force", ["", "spare=130"])
@pytest.mark.parametrize("deterministic", [False, True])
def test_a_graph_replays_on_new_values_and_lengths(gpu, deterministic, force):
    arguments, d_out = packed_problem(gpu)
    graph = torch.cuda.CUDAGraph()
    with paths.Path("cuda", force).forced():
        gradients(arguments | {"deterministic": deterministic}, d_out)
        with torch.cuda.graph(graph):
            found = gradients(arguments | {"deterministic": deterministic}, d_out)
    for q_lengths in ([100, 0, 300], [1, 398, 1], [250, 150, 0]):
        for tensor in (arguments["q"], arguments["k"], arguments["v"], d_out):
            tensor.copy_(gpu.normal(*tensor.shape))
        arguments["q_offsets"].copy_(gpu.offsets(q_lengths))
        graph.replay()
        gradient_oracle.Expectation(arguments, d_out).check(found)


def test_backward_follows_the_stream_of_forward(gpu):
    arguments, d_out = packed_problem(gpu)
    arguments["deterministic"] = True
    expected = gradients(arguments, d_out)
    late_d_out, stream = torch.zeros_like(d_out), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        stream.wait_stream(torch.cuda.default_stream())
        gradients(arguments, late_d_out)  # allocating for the stream may wait for the GPU
        torch.cuda._sleep(100_000_000)  # a launch on any other stream would read zeros
        late_d_out.copy_(d_out)
        found = gradients(arguments, late_d_out)
    torch.cuda.synchronize()
    assert_same_bits(found, expected)


def test_training_never_waits_for_the_gpu(gpu):
    arguments, d_out = packed_problem(gpu)
    arguments["dropout"] = 0.2
    expectation = gradient_oracle.Expectation(for_oracle(arguments), d_out)
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = gradients(arguments, d_out)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    expectation.check(found)


def test_packed_rows_past_the_last_offset_have_no_gradient(gpu):
    offsets = {"q_offsets": gpu.offsets([100, 50]), "k_offsets": gpu.offsets([200, 70])}
    arguments = named(gpu.qkv(700, 600, batch=None, heads=2, kv_heads=1), **offsets)
    d_out = random_d_out(gpu, arguments)
    expectation = gradient_oracle.Expectation(arguments, d_out)
    for path in paths.BACKWARD_GPU_PATHS:
        with path.forced():
            found = gradients(arguments, d_out)
        expectation.check(found)
        assert not any(
            found[name][rows:].any() for name, rows in [("q", 150), ("k", 270), ("v", 270)]
        )


@pytest.mark.sanitizer
@pytest.mark.parametrize("force", ["", "fused=0,gather=1", "spare=130"])
def test_garbage_offsets_and_lengths_stay_inside_the_tensors(gpu, force):
    """The inputs lie between NaNs, so a read outside them shows, and so does an unwritten row."""
    *qkv, d_out = (
        functional.pad(tensor, (0, 0, 0, 0, 512, 512), value=math.nan)[512:-512]
        for tensor in (*gpu.qkv(300, 400, batch=None, heads=2), gpu.normal(300, 2, 64))
    )
    for values in [
        ([0, 100, 200, 2**31 - 1], [0, 500, 700, 900], [2**31 - 1, 5, 5]),
        ([-(2**31), 100, 200, 301], [-7, -3, 10, 401], [-1, 1000, 1000]),
    ]:
        lengths = zip(
            ("q_offsets", "k_offsets", "key_lengths"), map(gpu.integers, values), strict=True
        )
        with paths.Path("cuda", force).forced():
            found = gradients(named(qkv, **dict(lengths)), d_out)
        assert all(gradient.isfinite().all() for gradient in found.values()), values


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": (200, 30)}], ids=str)
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_more_tiles_than_multiprocessors(gpu, dim, options):
    tensors = gpu.qkv(1000, 1111, batch=5, heads=8, kv_heads=4, dim=dim)
    d_out = gpu.normal(*tensors[0].shape)
    found = gradients(named(tensors, **options), d_out)
    for own in (slice(index, index + 1) for index in range(5)):
        expectation = gradient_oracle.Expectation(
            named([x[own] for x in tensors], **options), d_out[own]
        )
        expectation.check({name: gradient[own] for name, gradient in found.items()})


def test_many_uneven_packed_sequences(gpu):
    lengths = [(index * 397) % 700 if index % 7 else 0 for index in range(40)]
    offsets = gpu.offsets(lengths)
    tensors = gpu.qkv(sum(lengths), sum(lengths), batch=None, heads=4, kv_heads=2, dim=128)
    arguments = named(tensors, q_offsets=offsets, k_offsets=offsets, causal=True)
    d_out = random_d_out(gpu, arguments)
    expectation = gradient_oracle.Expectation(arguments, d_out)
    for force in ("", "fused=0"):
        with paths.Path("cuda", force).forced():
            expectation.check(gradients(arguments, d_out))


def test_a_summed_bias_gradient_needs_no_buffer_for_each_head(gpu):
    bias = gpu.normal(2048, 2048)
    arguments = named(gpu.qkv(2048, 2048, batch=4, heads=16), bias=bias)
    d_out = random_d_out(gpu, arguments)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    found = gradients(arguments, d_out)
    assert torch.cuda.max_memory_allocated() - before < 4 * 16 * bias.nbytes / 4
    assert found["bias"].isfinite().all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=paths.name_of)
@pytest.mark.parametrize("outliers", [0, 0.001])
def test_error_is_at_most_a_quarter_above_cudnn(gpu, dtype, outliers):
    shape = (1, 4096, 4, 128)

    def draw():
        base, extra = (gpu.normal(*shape, dtype=torch.float32) for _ in range(2))
        return (base + 10 * extra * gpu.coin(*shape, probability=outliers)).to(dtype)

    def cudnn(q, k, v):
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            out = functional.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)))
        return out.transpose(1, 2), None

    tensors, d_out = (draw(), draw(), draw()), gpu.normal(*shape, dtype=dtype)
    by_head = [
        gradient_oracle.gradients(
            oracle.attention,
            named([x[:, :, [head]].double() for x in tensors]),
            d_out[:, :, [head]],
        )
        for head in range(4)
    ]
    ours = gradients(named(tensors), d_out)
    peer = gradient_oracle.gradients(cudnn, named(tensors), d_out)
    for name in "qkv":
        exact = torch.cat([own[name] for own in by_head], dim=2)
        error = oracle.relative_error(ours[name], exact)
        assert error <= 1.25 * oracle.relative_error(peer[name], exact), name


@pytest.mark.sanitizer
@pytest.mark.parametrize(
    ("force", "dim", "layout", "with_features"),
    [
        ("", 64, "contiguous", False),
        ("", 128, "heads_first", False),
        ("fused=0", 128, "contiguous", False),
        ("", 256, "contiguous", False),
        ("", 37, "odd_start", False),
        ("", 64, "contiguous", True),
    ],
)
def test_ragged_edges(gpu, force, dim, layout, with_features):
    tensors = gpu.qkv(201, 333, batch=2, heads=6, kv_heads=2, dim=dim)
    arguments = named([laid_out(tensor, layout) for tensor in tensors], causal=True)
    arguments["key_lengths"] = gpu.integers([333, 150])
    if with_features:
        arguments |= {
            "bias": gpu.normal(6, 201, 333),
            "mask": gpu.coin(2, 1, 201, 333),
            "alibi_slopes": gpu.normal(2, 6).abs() / 8,
            "sinks": gpu.normal(6),
            "softcap": 5.0,
            "dropout": 0.2,
        }
    d_out, d_lse = random_d_out(gpu, arguments), random_d_lse(gpu, arguments)
    # The oracle runs on the CPU here: under a sanitizer, its own GPU kernels would take the time.
    on_cpu = {
        name: x.cpu() if torch.is_tensor(x) else x for name, x in for_oracle(arguments).items()
    }

    def merged(**call):
        return tilewise.merge(tilewise.attention(**call, return_lse=True))

    with paths.Path("cuda", force).forced():
        found = gradient_oracle.gradients(merged, arguments, d_out, d_lse)
    expectation = gradient_oracle.Expectation(on_cpu, d_out.cpu(), d_lse.cpu())
    expectation.check({name: gradient.cpu() for name, gradient in found.items()})
