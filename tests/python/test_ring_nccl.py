"""tilewise.distributed over NCCL, with a process for each GPU, up to four."""

import pytest
import torch
import torch.distributed as dist

from rings import random_case
from tilewise.distributed import ring_attention, shard, unshard
from tilewise.distributed._group import Group
from worlds import World

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module", params=["nccl", "cpu:gloo,cuda:nccl"])
def world(request, tmp_path_factory):
    size = min(torch.cuda.device_count(), 4)
    with World(size, tmp_path_factory.mktemp("world"), request.param) as started:
        yield started


def own_results(case):
    q, k, v = (shard(case.arguments[name].cuda()).requires_grad_() for name in "qkv")
    out, lse = ring_attention(**case.arguments | {"q": q, "k": k, "v": v}, return_lse=True)
    out.backward(shard(case.d_out.cuda()))
    gradients = {"q": q.grad.cpu(), "k": k.grad.cpu(), "v": v.grad.cpu()}
    return out.detach().cpu(), lse.detach().cpu(), gradients


@pytest.mark.parametrize("causal", [False, True])
def test_ranks_equal_one_process(world, causal):
    case = random_case(torch.bfloat16, 384, 384, sizes={"dim": 64}, causal=causal)
    case.check(world.results(own_results, case))


def there_and_back(x):
    return unshard(shard(x.cuda())).cpu()


def test_unshard_undoes_shard(world):
    x = torch.arange(48, dtype=torch.int16).view(2, 24)
    assert all(torch.equal(whole, x) for whole in world.results(there_and_back, x))


def pass_on_twice():
    group = Group(None)
    dist.all_reduce(torch.zeros(1, device="cuda"))  # NCCL connects in its first collective
    sent = [torch.full((2**20,), 2 * group.rank + turn, device="cuda") for turn in (0, 1)]
    arrivals = [group.pass_on([tensor]) for tensor in sent]
    return [arrival()[0].unique().item() for arrival in arrivals]


def test_transfers_arrive_in_order(world):
    """A single rank sends to itself, so one GPU is enough to reach NCCL."""
    previous = [(rank - 1) % world.size for rank in range(world.size)]
    assert world.results(pass_on_twice) == [[2 * rank, 2 * rank + 1] for rank in previous]
