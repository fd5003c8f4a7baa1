"""Graphs, streams and unchecked tables, for calls over pages on a GPU."""

import math

import pytest
import torch
import torch.nn.functional as functional

import paths
import tilewise
from inputs import Maker
from paged_inputs import Sequences, attend, pools_laid_out
from tilewise import _paged
from tilewise._call import PagedInputs, PagedOptions

pytestmark = pytest.mark.gpu

EVERY_PATH = pytest.mark.parametrize("gpu_path", paths.PAGED_GPU_PATHS, ids=str)
HUGE = 2**31 - 1


def test_the_kernel_just_before_may_write_the_lengths(gpu):
    """Ours let the next one start early, and this one is slow. Its output's bits are the lengths:
    negative ones count as 0, and huge ones as all that the table holds."""
    slow_q, slow_k, signs = gpu.qkv(1, 1 << 16)
    q = gpu.normal(32, 1, 8, 64)
    k_pages, v_pages = gpu.normal(2, 32 * 9, 16, 2, 64)
    table = gpu.integers(list(range(32 * 9))).view(32, 9)

    def step():
        lengths = tilewise.attention(slow_q, slow_k, signs).view(torch.int32).flatten()
        return lengths, tilewise.paged_attention(q, k_pages, v_pages, table, lengths)

    graph = torch.cuda.CUDAGraph()
    with paths.Path("cuda", "splits=1").forced():
        step()
        with torch.cuda.graph(graph):
            lengths, found = step()
        for _ in range(10):
            signs[:] = gpu.normal(64).sign()
            graph.replay()
            expected = tilewise.paged_attention(q, k_pages, v_pages, table, (lengths > 0) * 9 * 16)
            torch.testing.assert_close(found, expected)


@EVERY_PATH
def test_one_graph_appends_and_attends_at_any_lengths(gpu, gpu_path):
    q, k, v = gpu.qkv(200, 200, batch=None, heads=4, kv_heads=2)
    k_pages, v_pages = gpu.full(2, 500, 16, 2, 64, value=math.nan)
    table = torch.zeros(4, 400, dtype=torch.int32, device="cuda")
    offsets, before, after = gpu.offsets([50] * 4), gpu.integers([0] * 4), gpu.integers([50] * 4)

    def step():
        where = {"key_lengths": before, "block_table": table, "offsets": offsets}
        tilewise.append_kv(k, v, k_pages, v_pages, **where)
        return tilewise.paged_attention(
            q, k_pages, v_pages, table, after, q_offsets=offsets, causal=True, return_lse=True
        )

    graph = torch.cuda.CUDAGraph()
    with gpu_path.forced():
        step()
        with torch.cuda.graph(graph):
            result = step()
    for q_lengths, k_lengths in [
        ([1, 197, 1, 1], [6000, 300, 1, 17]),
        ([50, 50, 50, 50], [50, 900, 64, 2000]),
        ([0, 3, 0, 197], [0, 3, 500, 197]),
        ([1, 197, 1, 1], [30, 5000, 999, 2]),
    ]:
        sequences = Sequences.random(gpu, q_lengths, k_lengths)
        expectation = sequences.expectation(causal=True)
        ends = zip(gpu.offsets(k_lengths)[1:].tolist(), q_lengths, strict=True)
        new = [key for end, count in ends for key in range(end - count, end)]
        q[:], k[:], v[:] = sequences.q, sequences.k[new], sequences.v[new]
        sequences.k[new] = sequences.v[new] = math.nan
        inputs = sequences.paged()
        k_pages[: len(inputs.k_pages)] = inputs.k_pages
        v_pages[: len(inputs.v_pages)] = inputs.v_pages
        table[:, : inputs.block_table.shape[1]] = inputs.block_table
        offsets[:], after[:] = inputs.q_offsets, inputs.key_lengths
        before[:] = after - offsets.diff()
        for tensor in result:
            tensor.fill_(math.nan)
        graph.replay()
        expectation.check(*result)


def test_work_follows_the_current_stream_and_repeats_its_bits(gpu):
    inputs = Sequences.random(gpu, [1, 100, 1], [9000, 400, 30]).paged()
    expected, late_q, stream = attend(inputs)[0], torch.zeros_like(inputs.q), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(100_000_000)  # a launch on any other stream would read zeros
        late_q.copy_(inputs.q)
        outs = [attend(inputs._replace(q=late_q))[0] for _ in range(20)]
    torch.cuda.synchronize()
    assert all(torch.equal(out, expected) for out in outs)


def guarded(tensor, value):
    """The same values in the middle of a larger tensor, and that tensor."""
    whole = functional.pad(tensor, (0, 0) * (tensor.ndim - 1) + (64, 64), value=value)
    return whole[64:-64], whole


def assert_guards_hold(whole, value):
    assert (whole[:64] == value).all()
    assert (whole[-64:] == value).all()


GARBAGE = [  # offsets, lengths, and what every third entry of the table holds
    ([0, 1, 3, 200], [HUGE, 5000, 400], 40),
    ([0, 1, 100, HUGE], [-1, 321, -HUGE], -1),
    ([-HUGE, 1, 2, 201], [320, 320, 320], HUGE),
    ([0, 150, 50, 200], [300, 1, 319], -HUGE),
    ([200, 2, 1, 0], [100, 100, 100], 104),
]


def garbage_table(gpu, entry):
    table = (torch.arange(60, device=gpu.device, dtype=torch.int32) % 19).view(3, 20)
    table[:, 1::3] = entry
    return guarded(table, 20)[0]


@pytest.mark.sanitizer
@EVERY_PATH
@pytest.mark.parametrize("extra", ["nothing", "key_starts", "shared_prefixes"])
def test_attention_stays_inside_its_tensors_whatever_the_indices(gpu, gpu_path, extra):
    """NaN lies around the inputs, and in page 20, which only entries around the table name."""
    q, k_pages, v_pages = (
        guarded(gpu.normal(*shape), math.nan)[0]
        for shape in [(200, 4, 64), (40, 16, 2, 64), (40, 16, 2, 64)]
    )
    k_pages[20] = v_pages[20] = math.nan
    extras = {
        "key_starts": gpu.integers([-5, HUGE, 33]),
        "shared_prefixes": gpu.integers([[HUGE, 7, -1, HUGE], [200, 0, 0, 2], [-4, -9, 3, 1]]),
    }
    for offsets, lengths, entry in GARBAGE:
        out, whole = guarded(torch.zeros_like(q), 7)
        inputs = PagedInputs(
            q,
            k_pages,
            v_pages,
            garbage_table(gpu, entry),
            gpu.integers(lengths),
            q_offsets=gpu.integers(offsets),
            **{name: value for name, value in extras.items() if name == extra},
        )
        with gpu_path.forced():
            _paged.attend(inputs, PagedOptions(causal=True), out=out)
        assert_guards_hold(whole, 7)
        # A wrong hint may leave a row with parts that nobody computed.
        assert extra == "shared_prefixes" or out.isfinite().all(), (offsets, lengths, entry)


@pytest.mark.sanitizer
def test_append_stays_inside_its_tensors_whatever_the_indices(gpu):
    k, v = (guarded(gpu.normal(200, 2, 64), math.nan)[0] for _ in range(2))
    (k_pages, k_whole), (v_pages, v_whole) = (
        guarded(gpu.full(40, 16, 2, 64, value=7), 7) for _ in range(2)
    )
    angles = guarded(gpu.normal(50, 32, dtype=torch.float32), math.nan)[0]
    rotary = {"rotary_cos": angles, "rotary_sin": angles}
    for offsets, lengths, entry in [*GARBAGE, ([0, 1, 3, 200], [16, 15, 10], 40)]:
        where = {
            "key_lengths": gpu.integers(lengths),
            "block_table": garbage_table(gpu, entry),
            "offsets": gpu.integers(offsets),
        }
        tilewise.append_kv(k, v, k_pages, v_pages, **where)
        tilewise.append_kv(k, v, k_pages, v_pages, **where, **rotary)
    wild = gpu.integers([640, 2**32 + 320, -(2**40), 2**62, 3] * 40, torch.int64)
    tilewise.append_kv(k, v, k_pages, v_pages, slots=wild)
    slots = gpu.integers(range(200))
    tilewise.append_kv(k, v, k_pages, v_pages, slots=slots, positions=wild, **rotary)
    for pages, whole in ((k_pages, k_whole), (v_pages, v_whole)):
        assert_guards_hold(whole, 7)
        assert whole.isfinite().all()
        assert (pages[20] == 7).all()


@pytest.mark.sanitizer
@pytest.mark.parametrize(
    ("dim", "page_size", "layout", "float8"),
    [
        (128, 16, "contiguous", False),
        (128, 16, "heads_first", True),
        (37, 3, "odd_start", False),
    ],
)
def test_ragged_edges(dim, page_size, layout, float8):
    """The oracle runs on the CPU: under a sanitizer, its own GPU kernels would take the time."""
    lengths = [1, 131, 5, 1], [1001, 333, 5, 17]
    sequences = Sequences.random(Maker("cpu", torch.bfloat16), *lengths, dim=dim, float8=float8)
    inputs = PagedInputs(*(x if x is None else x.cuda() for x in sequences.paged(page_size)))
    k_pages, v_pages = pools_laid_out(inputs.k_pages, inputs.v_pages, layout)
    out, lse = attend(inputs._replace(k_pages=k_pages, v_pages=v_pages), causal=True)
    sequences.expectation(causal=True).check(out.cpu(), lse.cpu())


def test_float32_over_float8_pages_is_refused_by_name(gpu):
    inputs = Sequences.random(gpu, [1], [20], float8=True).paged()
    with pytest.raises(TypeError, match=r"q has dtype float32 and k_pages float8_e4m3fn.*CPU"):
        attend(inputs._replace(q=inputs.q.float()))
    with pytest.raises(ValueError, match="block_table is on device cpu; expected cuda:0"):
        attend(inputs._replace(block_table=inputs.block_table.cpu()))
