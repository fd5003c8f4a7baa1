"""tilewise.distributed in processes of their own, over Gloo on loopback."""

import itertools
import math
import os
import re
import signal
import time
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import gradient_oracle
import oracle
import paths
import tilewise
from inputs import laid_out, run_python
from rings import positions_of, random_case
from tilewise import _torch
from tilewise.distributed import ring_attention, shard, unshard
from worlds import DIED, World

FLOAT32, FLOAT64, BFLOAT16 = torch.float32, torch.float64, torch.bfloat16


@pytest.fixture(scope="module")
def world_of(tmp_path_factory):
    worlds = {}

    def started_once(size):
        if size not in worlds:
            worlds[size] = World(size, tmp_path_factory.mktemp("world"))
        return worlds[size]

    yield started_once
    for world in worlds.values():
        world.__exit__()


@pytest.fixture(params=[2, 3, 4])
def world(request, world_of):
    return world_of(request.param)


@pytest.fixture
def trio(world_of):
    return world_of(3)


def own_results(case, attend=ring_attention, group=None, layout="contiguous"):
    own = {name: laid_out(shard(case.arguments[name], group=group), layout) for name in "qkv"}
    d_out = None if case.d_out is None else shard(case.d_out, group=group)
    d_lse = None if case.d_lse is None else shard(case.d_lse, dim=2, group=group)
    results = []

    def run(**arguments):
        results.extend(attend(**arguments, group=group, return_lse=True))
        return results

    gradients = gradient_oracle.gradients(run, case.arguments | own, d_out, d_lse, case.wanted)
    return *(result.detach() for result in results), gradients


def check(world, case, *more):
    case.check(world.results(own_results, case, *more))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dtype", [FLOAT64, FLOAT32, BFLOAT16, torch.float16], ids=paths.name_of)
def test_ranks_equal_one_process(world, dtype, causal):
    check(world, random_case(dtype, causal=causal))


OPTIONS = {
    "scale and softcap": {"scale": 0.4, "softcap": 3.0, "causal": True},
    "sliding window": {"window": (17, 5), "causal": True},
    "window on both sides": {"window": (3, 40)},
    "gradient of the LSE": {"uses_lse": True, "causal": True},
    "more keys": {"queries": 48, "causal": True},
    "rows that see nothing": {"keys": 24, "causal": True},
    "cross-attention": {"keys": 48},
    "a token a chunk": {"queries": 24, "keys": 24, "causal": True},
    "one KV head, other values": {"sizes": {"kv_heads": 1, "value_dim": 20}, "causal": True},
    "ungrouped heads": {"sizes": {"kv_heads": 6}, "causal": True},
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_options_mean_what_they_do_in_one_process(world, options):
    check(world, random_case(FLOAT64, **options))


def test_a_group_of_one_needs_no_transfer(world_of):
    check(world_of(1), random_case(FLOAT32, causal=True))


@pytest.mark.parametrize("wanted", ["q", "k", "v", "qv"])
def test_only_some_gradients_are_wanted(trio, wanted):
    check(trio, random_case(FLOAT64, causal=True)._replace(wanted=wanted))


def test_the_loss_uses_only_the_lse(trio):
    check(trio, random_case(FLOAT64, causal=True, uses_lse=True)._replace(d_out=None))


@pytest.mark.parametrize("layout", ["heads_first", "spaced"])
def test_any_strides(trio, layout):
    check(trio, random_case(FLOAT32, causal=True), ring_attention, None, layout)


def checkpointed(q, k, v, **options):
    return checkpoint(partial(ring_attention, **options), q, k, v, use_reentrant=False)


def compiled(q, k, v, **options):
    return torch.compile(lambda q: ring_attention(1 * q, k, v, **options), backend="aot_eager")(q)


@pytest.mark.parametrize("attend", [checkpointed, compiled])
def test_inside_pytorchs_wrappers(world_of, attend):
    check(world_of(2), random_case(FLOAT32, causal=True), attend)


def under_autocast(q, k, v, **options):
    with torch.autocast("cpu", BFLOAT16):
        return ring_attention(q.float(), k.float(), v.float(), **options)


def test_autocast_casts_the_operands(trio):
    check(trio, random_case(BFLOAT16, causal=True), under_autocast)


def options_that_reach_backward(case):
    with mock.patch.object(_torch, "attention_backward", wraps=_torch.attention_backward) as kernel:
        own_results(case)
    return [call.args[1] for call in kernel.call_args_list]


def test_deterministic_reaches_every_kernel(trio):
    case = random_case(FLOAT32, deterministic=True)
    for calls in trio.results(options_that_reach_backward, case):
        assert [options.deterministic for options in calls] == [True] * 3


@pytest.mark.parametrize("empty", [{"queries": 0}, {"keys": 0}, {"sizes": {"batch": 0}}], ids=str)
def test_empty_inputs(trio, empty):
    case = random_case(FLOAT32, causal=True, **empty)
    for out, lse, gradients in trio.results(own_results, case):
        assert out.shape == (len(case.d_out), case.d_out.shape[1] // 3, 6, 32)
        assert (lse == -math.inf).all()
        assert not any(result.any() for result in (out, *gradients.values()))


def attend_to_thirds(q, k, v):
    return ring_attention(*(x.chunk(3, dim=1)[dist.get_rank()] for x in (q, k, v)))


def test_without_a_mask_any_even_split_will_do(trio):
    arguments = random_case(FLOAT64, 15, 21).arguments
    outs = trio.results(attend_to_thirds, *arguments.values())
    oracle.Expectation(**arguments).check(torch.cat(outs, dim=1))


def results_in_groups(groups, cases):
    for members, group, case in zip(groups, list(map(dist.new_group, groups)), cases, strict=True):
        if dist.get_rank() in members:
            whole = unshard(shard(case.d_out, group=group), group=group)
            assert torch.equal(whole, case.d_out)
            results = own_results(case, group=group)
    return results


@pytest.mark.parametrize("groups", [[[0, 2], [1, 3]], [[0], [1, 2, 3]]], ids=str)
def test_sub_groups_run_rings_of_their_own(world_of, groups):
    cases = random_case(FLOAT64, causal=True), random_case(FLOAT32, 48, 48, causal=True)
    results = world_of(4).results(results_in_groups, groups, cases)
    for members, case in zip(groups, cases, strict=True):
        case.check([results[rank] for rank in members])


def there_and_back(x, dim):
    own = shard(x, dim=dim)
    return own, unshard(own, dim=dim)


@pytest.mark.parametrize("dim", [0, 1, -1])
@pytest.mark.parametrize("dtype", [torch.int64, torch.int16, torch.bool, BFLOAT16], ids=str)
def test_unshard_undoes_shard(world, dtype, dim):
    x = torch.randint(3, (24, 48, 24)).to(dtype).transpose(0, 2)
    for rank, (own, whole) in enumerate(world.results(there_and_back, x, dim)):
        assert torch.equal(own, x.index_select(dim, positions_of(rank, world.size, x.shape[dim])))
        assert whole.dtype == dtype
        assert torch.equal(whole, x)


def gradients_of_whole_sequences(case):
    def run(q, k, v, **options):
        return unshard(ring_attention(shard(q), shard(k), shard(v), **options)), None

    return gradient_oracle.gradients(run, *case)


def test_gradients_flow_through_shard_and_unshard(trio):
    case = random_case(FLOAT64, causal=True)
    by_rank = trio.results(gradients_of_whole_sequences, case)
    summed = {name: sum(gradients[name] for gradients in by_rank) for name in "qkv"}
    gradient_oracle.Expectation(*case).check(summed)


def zeros(tokens=4, heads=2, dim=8, **options):
    return torch.zeros(1, tokens, heads, dim, **options)


def operands(*sizes, **options):
    return {name: zeros(*sizes, **options) for name in "qkv"}


def call_with_changes(changes, ranks=(1,)):
    return ring_attention(**operands() | (changes if dist.get_rank() in ranks else {}))


def assert_all_raise(outcomes, kind, message):
    for outcome in outcomes:
        assert type(outcome) is kind
        assert re.search(message, str(outcome))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (operands(6), r"q's shape is \(1, 4, 2, 8\) on rank 0, and .* \(1, 6, 2, 8\) on rank 1"),
        (operands(2, 4), "q's shape"),
        ({"k": zeros(heads=1), "v": zeros(heads=1)}, "k's shape"),
        ({"v": zeros(dim=4)}, "v's shape"),
        (operands(dtype=BFLOAT16), "q's dtype is torch.bfloat16 on rank 1"),
        ({"k": zeros(requires_grad=True)}, "k.requires_grad is True on rank 1"),
        ({"causal": True}, "causal is True on rank 1"),
        ({"window": (1, 2)}, r"window is \(1, 2\) on rank 1"),
        ({"scale": 2}, "scale is 2.0 on rank 1"),
        ({"softcap": 2.0}, "softcap is 2.0 on rank 1"),
        ({"deterministic": True}, "deterministic is True on rank 1"),
        ({"return_lse": True}, "return_lse is True on rank 1"),
    ],
)
def test_ranks_that_disagree_all_raise_and_can_go_on(trio, changes, message):
    assert_all_raise(trio.outcomes(call_with_changes, changes), ValueError, message)
    check(trio, random_case(FLOAT32, 24, 24))


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"q": None}, TypeError, "q is a NoneType; it must be a torch.Tensor"),
        ({"v": zeros().numpy()}, TypeError, "v is a ndarray"),
        ({"q": zeros()[0]}, ValueError, "q has shape .* expected 4 dimensions"),
        ({"k": zeros(dim=4)}, ValueError, "k has shape"),
        ({"q": zeros(heads=3)}, ValueError, "heads"),
        ({"k": zeros(dtype=FLOAT64)}, TypeError, "k has dtype"),
        ({"k": zeros(device="meta")}, ValueError, "k is on meta, but the group serves only"),
        ({"q": zeros(dtype=torch.float8_e4m3fn)}, TypeError, "does not take FP8"),
        (operands(3) | {"causal": True}, ValueError, "q has 3 tokens .* an even number"),
        ({"causal": torch.ones(4, 4)}, TypeError, "causal is a tensor"),
        ({"window": (-1, 0)}, ValueError, "left size is -1"),
        ({"window": "é" * 2000}, TypeError, "window is 'ééé"),
        ({"softcap": 0}, ValueError, "softcap is 0"),
    ],
)
def test_one_ranks_bad_input_raises_on_all(trio, changes, kind, message):
    outcomes = trio.outcomes(call_with_changes, changes)
    assert_all_raise(outcomes, kind, message)
    assert_all_raise(outcomes[::2], kind, "^rank 1 could not make this call")
    check(trio, random_case(FLOAT32, 24, 24))


def one_rank_skips_backward():
    arguments = operands(requires_grad=True)
    out = ring_attention(**arguments)
    return ring_attention(**arguments) if dist.get_rank() == 2 else out.sum().backward()


def one_rank_unshards():
    return unshard(zeros()) if dist.get_rank() == 2 else ring_attention(**operands())


def unshard_unequal_shards():
    return unshard(zeros(2 + 2 * dist.get_rank()))


def differentiate_twice():
    arguments = operands(requires_grad=True)
    [dq] = torch.autograd.grad(ring_attention(**arguments).sum(), arguments["q"], create_graph=True)
    dq.sum().backward()


def map_over_queries():
    return torch.vmap(lambda q: ring_attention(q, zeros(), zeros()))(zeros()[None])


@pytest.mark.parametrize(
    ("function", "kind", "message"),
    [
        (one_rank_skips_backward, ValueError, "backward pass on rank 0, and .* on rank 2"),
        (one_rank_unshards, ValueError, "the call is unshard on rank 2"),
        (unshard_unequal_shards, ValueError, "must agree, but x's shape"),
        (partial(unshard, zeros(3)), ValueError, "3 tokens .* an even number"),
        (partial(shard, zeros(9)), ValueError, "9 tokens .* a multiple of 6"),
        (partial(shard, zeros(6), dim=4), ValueError, "dim is 4"),
        (partial(shard, zeros(6), dim=1.0), TypeError, "dim is a float"),
        (partial(shard, [1, 2]), TypeError, "x is a list"),
        (partial(shard, zeros(6), group=[0, 1]), TypeError, "group is a list"),
        (differentiate_twice, NotImplementedError, "no second derivative"),
        (map_over_queries, NotImplementedError, "torch.func"),
    ],
)
def test_misuse_raises_on_all(trio, function, kind, message):
    assert_all_raise(trio.outcomes(function), kind, message)


def call_in_the_last_two(changes):
    group = dist.new_group([1, 2])
    return ring_attention(**operands() | (changes if dist.get_rank() == 2 else {}), group=group)


def test_errors_in_a_sub_group_give_global_ranks(trio):
    outsider, *members = trio.outcomes(call_in_the_last_two, {"causal": True})
    assert_all_raise([outsider], ValueError, "does not include this process, rank 0")
    assert_all_raise(members, ValueError, "False on rank 1, and causal is True on rank 2")


def test_without_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        ring_attention(**operands())


def die():
    time.sleep(1)  # A rank that is just sending to this one would notice only at Gloo's timeout.
    os.kill(os.getpid(), signal.SIGKILL)


def run_out_of_memory():
    raise torch.OutOfMemoryError


def lose_rank_1(failure, kernel, calls_before):
    """Rank 3 is no neighbour of rank 1, and all who survive stay alive."""
    real, calls = getattr(_torch, kernel), itertools.count()

    def failing(*arguments):
        return failure() if next(calls) == calls_before else real(*arguments)

    dist.barrier()
    with mock.patch.object(_torch, kernel, failing if dist.get_rank() == 1 else real):
        ring_attention(**operands(requires_grad=True)).sum().backward()


@pytest.mark.parametrize(
    ("failure", "kernel", "calls_before"),
    [
        pytest.param(die, "attention", 0, id="dies in its checks"),
        pytest.param(die, "attention", 1, id="dies in forward"),
        pytest.param(die, "attention_backward", 1, id="dies in backward"),
        pytest.param(run_out_of_memory, "attention", 1, id="fails in forward"),
        pytest.param(run_out_of_memory, "attention_backward", 1, id="fails in backward"),
    ],
)
def test_losing_a_rank_raises_on_all_others(tmp_path, failure, kernel, calls_before):
    with World(4, tmp_path) as world:
        outcomes = world.outcomes(lose_rank_1, failure, kernel, calls_before)
    lost = outcomes.pop(1)
    assert lost is DIED if failure is die else isinstance(lost, torch.OutOfMemoryError)
    assert_all_raise(outcomes, RuntimeError, "another rank has died, failed")


def test_the_module_is_imported_only_when_asked_for():
    program = "import sys, tilewise; print({'torch', 'tilewise.distributed'} & set(sys.modules))"
    assert run_python(program) == "set()"
    public = sorted(name for name in vars(tilewise.distributed) if not name.startswith("_"))
    assert public == tilewise.distributed.__all__ == ["ring_attention", "shard", "unshard"]
