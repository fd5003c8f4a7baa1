"""The ring's schedule and arithmetic, with threads for ranks. These run on a GPU too."""

import itertools
import math
import queue
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import oracle
import paths
from inputs import Maker, assert_rows
from rings import Case, joined, positions_of, random_case
from tilewise import _torch
from tilewise._call import Inputs, Options
from tilewise.distributed import _passes
from tilewise.distributed._zigzag import pieces_of
from training import named
from worlds import PATIENCE

CAUSAL, UNBOUNDED = (None, 0), (None, None)


def both_passes(ring, inputs, options, d_out, d_lse=None):
    results = _passes.forward(ring, inputs, options)
    gradients = _passes.backward(ring, inputs, options, (True,) * 3, results, d_out, d_lse)
    return *results.out_and_lse(inputs.q.dtype), dict(zip("qkv", gradients, strict=True))


class ThreadRank:
    def __init__(self, rank, inboxes):
        self.rank, self.size, self._inboxes = rank, len(inboxes), inboxes
        self._transfers = itertools.count()

    def pass_on(self, tensors):
        """As with NCCL, transfers match in the order in which they start."""
        number = next(self._transfers)
        self._inboxes[(self.rank + 1) % self.size][number].put([x.clone() for x in tensors])
        return lambda: self._inboxes[self.rank][number].get(timeout=PATIENCE.total_seconds())


def run_ring(case, ranks):
    inboxes = [[queue.SimpleQueue() for _ in range(3 * ranks)] for _ in range(ranks)]
    q, k, v, *_ = case.arguments.values()
    options = Options(**{name: x for name, x in case.arguments.items() if name not in "qkv"})

    def run(rank):
        *qkv, d_out = (x[:, positions_of(rank, ranks, x.shape[1])] for x in (q, k, v, case.d_out))
        return both_passes(ThreadRank(rank, inboxes), Inputs(*qkv), options, d_out)

    with ThreadPoolExecutor(ranks) as pool:
        return list(pool.map(run, range(ranks)))


def visible(queries, keys, window):
    distance = torch.arange(keys) - torch.arange(queries)[:, None] - (keys - queries)
    left, right = (math.inf if side is None else side for side in window)
    return (-left <= distance) & (distance <= right)


def scores_computed(rank, owner, ranks, queries, keys, window):
    """How often the calls of one step compute each score of two shards."""
    counts = torch.zeros(queries, keys, dtype=torch.int64)
    for piece in pieces_of(rank, owner, ranks, queries, keys, window):
        assert all(side is None or side >= 0 for side in piece.window)
        part = counts[piece.queries, piece.keys]
        part += visible(*part.shape, piece.window)
    return counts


@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize(("queries", "keys"), [(2, 2), (6, 6), (2, 6), (6, 4)])
def test_each_visible_score_is_computed_once(ranks, queries, keys):
    for window in itertools.product([None, 0, 1, 3, 7, 2**70], [None, 0, 2, 8]):
        bounded = tuple(None if side == 2**70 else side for side in window)
        whole = visible(ranks * queries, ranks * keys, bounded).long()
        for rank, owner in itertools.product(range(ranks), repeat=2):
            rows = positions_of(rank, ranks, ranks * queries)
            expected = whole[rows][:, positions_of(owner, ranks, ranks * keys)]
            assert torch.equal(scores_computed(rank, owner, ranks, queries, keys, window), expected)


@pytest.mark.parametrize("ranks", [2, 3, 4, 8])
def test_causal_work_is_even_at_every_step_and_takes_one_call(ranks):
    for step in range(ranks):
        steps = [(rank, (rank - step) % ranks, ranks, 10, 10, CAUSAL) for rank in range(ranks)]
        assert {scores_computed(*each).sum().item() for each in steps} == {50 if step else 55}
        assert {len(pieces_of(*each)) for each in steps} == {1}


@pytest.mark.parametrize("window", [UNBOUNDED, CAUSAL, (70, 9)], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=paths.name_of)
def test_a_long_ring_meets_the_rule(device, dtype, window):
    sizes = {"batch": 1, "heads": 2, "kv_heads": 1, "dim": 64}
    case = random_case(dtype, 256, 256, device=device, sizes=sizes, window=window)
    case.check(run_ring(case, 16))


def test_error_does_not_grow_with_the_ranks(device):
    sizes = {"batch": 1, "heads": 2, "kv_heads": 1, "dim": 64}
    case = random_case(torch.bfloat16, 256, 256, device=device, sizes=sizes)
    wide = case._replace(
        arguments={name: x.cpu().double() for name, x in case.arguments.items()},
        d_out=case.d_out.cpu().double(),
    )

    def whole_results(case, ranks):
        by_rank = [(out, *gradients.values()) for out, _, gradients in run_ring(case, ranks)]
        return [joined(shards).cpu() for shards in zip(*by_rank, strict=True)]

    found = whole_results(case, 2), whole_results(case, 32), whole_results(wide, 1)
    for few, many, exact in zip(*found, strict=True):
        assert oracle.relative_error(many, exact) <= 1.1 * oracle.relative_error(few, exact)


def test_huge_scores_keep_their_sums(device):
    make = Maker(device, torch.bfloat16)
    q, k, v = make.probe(6, 6)
    case = Case(named((q.fill_(512), k.fill_(-1024), v)), torch.ones_like(q))
    for out, _, gradients in run_ring(case, 3):
        assert_rows(out, [3.5, 3.5])
        assert_rows(gradients["v"], [1, 1])


def test_one_hot_rows_have_no_gradient_in_their_scores(device):
    case = random_case(torch.float32, 48, 48, device=device, scale=1e12, window=CAUSAL)
    by_rank = run_ring(case, 3)
    case.check(by_rank)
    assert not any(gradients[name].any() for _, _, gradients in by_rank for name in "qk")


@pytest.mark.parametrize("scale", [0.5, 2.0, 8.0])
def test_peaked_rows_meet_the_rule(scale):
    case = random_case(torch.float32, scale=scale, window=CAUSAL)
    case.check(run_ring(case, 4))


def test_a_nan_reaches_only_its_row(device):
    case = random_case(torch.float32, 12, 12, device=device, window=CAUSAL)
    case.arguments["q"][1, 7, 2, 0] = math.nan
    out = joined([out for out, _, _ in run_ring(case, 3)])
    assert out.isnan().any(-1).nonzero().tolist() == [[1, 7, 2]]


class LoneRank:
    """Receives copies of what it sends, and knows what is on its way."""

    def __init__(self, size):
        self.rank, self.size, self.under_way = 1, size, []

    def pass_on(self, tensors):
        received, dtype = [x.clone() for x in tensors], tensors[0].dtype
        self.under_way.append(dtype)

        def arrival():
            self.under_way.remove(dtype)
            return received

        return arrival


def run_alone(ring):
    case = random_case(torch.bfloat16, 32, 32)
    both_passes(ring, Inputs(**case.arguments), Options(window=CAUSAL), case.d_out)


def test_transfers_are_under_way_while_kernels_run(monkeypatch):
    ring, seen = LoneRank(4), {"attention": [], "attention_backward": []}
    for name, log in seen.items():

        def logged(*arguments, log=log, kernel=getattr(_torch, name)):  # noqa: B008
            log.append(set(ring.under_way))
            return kernel(*arguments)

        monkeypatch.setattr(_torch, name, logged)
    run_alone(ring)
    keys, sums = {torch.bfloat16}, {torch.float32}
    assert seen["attention"] == [keys, keys, keys, set()]
    assert seen["attention_backward"] == [keys, keys, keys | sums, sums]
    assert not ring.under_way


class PeakMemory(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.peak, self._storages = 0, weakref.WeakSet()

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        if isinstance(result, torch.Tensor):
            self._storages.add(result.untyped_storage())
            self.peak = max(self.peak, sum(storage.nbytes() for storage in self._storages))
        return result


def test_a_ranks_memory_depends_on_its_shard_alone():
    peaks = []
    for ranks in (6, 24):
        with PeakMemory() as memory:
            run_alone(LoneRank(ranks))
        peaks.append(memory.peak)
    assert 0 < peaks[1] <= peaks[0]
