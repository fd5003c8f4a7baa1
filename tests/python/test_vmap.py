"""torch.func's transforms give what a loop over the samples gives."""

from functools import partial

import pytest
import torch

import oracle
import tilewise
from inputs import Maker
from interfaces import WAYS_IN
from tilewise import _core

cpu = Maker("cpu", torch.float64)
assert_same = partial(torch.testing.assert_close, rtol=1e-12, atol=1e-12)


def samples(count=3, batch=1):
    return [cpu.normal(count, batch, 6, 2, 8) for _ in range(3)]


def loss_of(run):
    return lambda *tensors: run(*tensors).square().sum()


def looped(run, *stacks):
    results = [run(*sample) for sample in zip(*stacks, strict=True)]
    if torch.is_tensor(results[0]):
        return torch.stack(results)
    return tuple(map(torch.stack, zip(*results, strict=True)))


def autograd_of(loss):
    def run(*tensors):
        tensors = [tensor.detach().requires_grad_() for tensor in tensors]
        return torch.autograd.grad(loss(*tensors), tensors)

    return run


@WAYS_IN
def test_vmap_and_gradients_on_either_side_of_it(run):
    stacks, loss = samples(), loss_of(run)
    assert_same(torch.vmap(run)(*stacks), looped(run, *stacks))
    expected = looped(autograd_of(loss), *stacks)
    assert_same(torch.vmap(torch.func.grad(loss, (0, 1, 2)))(*stacks), expected)
    assert_same(torch.func.grad(loss_of(torch.vmap(run)), (0, 1, 2))(*stacks), expected)
    assert_same(autograd_of(loss_of(torch.vmap(run)))(*stacks), expected)


def test_plain_samples_share_one_call(make):
    q, k, v = make.normal(2, 70, 3, 2, 64), *make.qkv(70, 70, batch=2, heads=2)[1:]
    calls = _core.call_count()
    outs = torch.vmap(tilewise.attention, (2, None, None))(q, k, v)
    assert _core.call_count() == calls + 1
    for out, sample in zip(outs, q.unbind(2), strict=True):
        oracle.Expectation(sample, k, v).check(out)


def test_each_sample_has_its_own_gradient_of_shared_tensors():
    def loss(q, k, v, bias, sinks):
        out, lse = tilewise.attention(q, k, v, bias=bias, sinks=sinks, return_lse=True)
        return out.square().sum() + lse.sum()

    q, k, v = samples(batch=2)
    shared = k[0], v[0], cpu.normal(6, 6), cpu.normal(2)
    found = torch.vmap(torch.func.grad(loss, (0, 1, 2, 3, 4)), (0, *[None] * 4))(q, *shared)
    assert_same(found, looped(lambda sample: autograd_of(loss)(sample, *shared), q))


def test_only_an_option_is_mapped():
    q, k, v = cpu.qkv(6, 6, heads=2)

    def run(mask):
        return tilewise.attention(q, k, v, mask=mask, return_lse=True)

    masks = cpu.coin(3, 6, 6)
    assert_same(torch.vmap(run)(masks), looped(run, masks))


def test_nested_and_empty_maps():
    stacks = [stack.unflatten(0, (2, 3)) for stack in samples(6)]
    run = tilewise.attention
    assert_same(torch.vmap(torch.vmap(run))(*stacks), looped(partial(looped, run), *stacks))
    assert torch.vmap(run)(*samples(0)).shape == (0, 1, 6, 2, 8)


def test_jacobians():
    q, k, v = cpu.qkv(3, 4, dim=2)
    expected = torch.func.jacrev(lambda k: oracle.attention(q, k, v))(k)

    def run(k):
        return tilewise.attention(q, k, v, return_lse=True)

    assert_same(torch.func.jacrev(run)(k), expected)
    assert_same(torch.autograd.functional.jacobian(run, k, vectorize=True), expected)


def test_dropout_follows_vmaps_randomness():
    q, k, v = cpu.qkv(16, 16)
    mapped = partial(torch.vmap, lambda q: tilewise.attention(q, k, v, dropout=0.5))
    twice = torch.stack([q, q])
    assert torch.equal(*mapped(randomness="same")(twice))
    assert not torch.equal(*mapped(randomness="different")(twice))
    with pytest.raises(RuntimeError, match="randomness"):
        mapped()(twice)
