"""Backward's kernels running side by side give what they give one after another."""

import pytest
import torch

import paths
import tilewise
from inputs import Maker
from training import gradients, named, random_d_out

pytestmark = [pytest.mark.gpu, pytest.mark.hopper]

LENGTHS = [(index * 397) % 1500 if index % 7 else 0 for index in range(30)]


def dense(gpu):
    return named(gpu.qkv(700, 900, batch=9, heads=16, dim=128))


def grouped(gpu):
    return named(gpu.qkv(3000, 3000, batch=3, heads=24, kv_heads=12, dim=64), window=(300, 0))


def padded(gpu):
    lengths = gpu.integers([0, 1000, 1, 640, 333, 999])
    return named(gpu.qkv(1000, 1000, batch=6, heads=20), key_lengths=lengths, causal=True)


def packed(gpu):
    rows, offsets = sum(LENGTHS), gpu.offsets(LENGTHS)
    tensors = gpu.qkv(rows, rows, batch=None, heads=8, dim=128)
    return named(tensors, q_offsets=offsets, k_offsets=offsets, causal=True)


def wide(gpu):
    return named(gpu.qkv(1024, 1024, batch=13, heads=8, dim=256), causal=True)


def sparse(gpu):
    blocks = gpu.coin(2, 1, 16, 16)
    blocks[:, :, 3] = blocks[..., 5] = False
    tensors = gpu.qkv(2000, 2000, batch=2, heads=52, kv_heads=26, dim=64)
    return named(tensors, block_mask=blocks, block_size=128)


def mostly_unlisted(gpu):
    blocks = gpu.coin(8, 8)
    blocks[:, :6] = False
    return named(gpu.qkv(1000, 1000, batch=3, heads=5), block_mask=blocks, causal=True)


# With one spare multiprocessor the pass waits to be prepared for; with most, finishing waits.
@pytest.mark.parametrize(
    "force",
    [
        "ordered=0",
        "spare=1,ordered=1",
        "spare=1,ordered=0",
        "spare=120,ordered=0",
        "spare=9,group_parts=2,ordered=0",
        "spare=9,query_splits=3,ordered=0",
    ],
)
@pytest.mark.parametrize("problem", [dense, grouped, padded, packed, wide, sparse, mostly_unlisted])
def test_a_relay_changes_no_result(problem, force):
    gpu = Maker("cuda", torch.bfloat16)
    force += ",group_parts=1"  # or the cuts could follow the relay, and change the bits
    # New values each time: a kernel that ran too early would otherwise find the right old ones.
    for _ in range(4):
        arguments = problem(gpu)
        d_out = random_d_out(gpu, arguments)
        with paths.Path("cuda", force).forced():
            found = gradients(arguments, d_out)
        with paths.Path("cuda", f"spare=0,{force}").forced():
            expected = gradients(arguments, d_out)
        assert torch.equal(found["k"], expected["k"])
        assert torch.equal(found["v"], expected["v"])
        # dQ's additions come in no fixed order, so it may be rounded the other way.
        torch.testing.assert_close(found["q"], expected["q"], rtol=2**-7, atol=1e-5)
    torch.cuda.empty_cache()


# Few long items leave most multiprocessors to the next kernel, while the last ones still run.
@pytest.mark.parametrize("parts", [1, 2])
@pytest.mark.parametrize(
    ("dim", "force"),
    [(128, "fused=1"), (128, "fused=0"), (192, "fused=1"), (256, ""), (256, "paired=0,spare=3")],
)
def test_kernels_that_start_early_read_nothing_unfinished(dim, force, parts):
    gpu = Maker("cuda", torch.bfloat16)
    for _ in range(4):
        arguments = named(gpu.qkv(6000, 1100, batch=1, heads=4, kv_heads=1, dim=dim))
        d_out = random_d_out(gpu, arguments)
        with paths.Path("cuda", f"group_parts={parts},{force}".strip(",")).forced():
            found = gradients(arguments, d_out)
        # These calls have one pass each, and no shares.
        with paths.Path("cuda", "group_parts=1").forced():
            for name in "qkv":
                expected = gradients(arguments, d_out, wanted=(name,))[name]
                torch.testing.assert_close(found[name], expected, rtol=2**-7, atol=1e-3)


@pytest.mark.parametrize("force", ["fused=1,ordered=0", "ordered=1", "fused=0"])
def test_the_kernel_just_before_may_write_any_input(gpu, force):
    """Ours let the next one start early, and these are slow. The lengths are an output's bits."""
    slow_q, slow_k, signs = gpu.qkv(200, 1 << 16)
    q, k, v = (x.requires_grad_() for x in gpu.qkv(200, 200))
    many = gpu.qkv(70, 70, batch=32)

    def slow():
        return tilewise.attention(slow_q, slow_k, signs)

    def step(make):
        x = make()
        attended = tilewise.attention(x, x, x)
        lengths = make().view(torch.int32).flatten()[:32]
        padded = tilewise.attention(*many, key_lengths=lengths)
        out = tilewise.attention(q, k, v)
        return attended, padded, *torch.autograd.grad(out, (q, k, v), make())[1:]

    graph = torch.cuda.CUDAGraph()
    with paths.Path("cuda", f"splits=1,{force}").forced(), torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        step(slow)
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            found = step(slow)
        for _ in range(10):
            signs[:] = gpu.normal(64).sign()
            graph.replay()
            finished = slow()
            torch.cuda.synchronize()
            assert all(map(torch.equal, found, step(finished.clone)))
