"""One seed gives one mask: in both passes, on every back end, and however a call is run."""

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import oracle
import philox
import tilewise
from inputs import Maker
from tilewise import _torch
from tilewise._call import Inputs, Options
from tilewise.flash_attn import flash_attn_func, flash_attn_varlen_func
from training import (
    check_both_passes,
    named,
    next_seed,
)

SEED = 0x7EDC_BA98_8654_3210


def indicator(make, shape, start=0):
    """Row `start + i` of each head is the i-th unit vector; other rows are 0."""
    batch, rows, heads, dim = shape
    position = torch.arange(rows, device=make.device) - start
    rows = position[:, None, None] == torch.arange(dim, device=make.device)
    return rows.to(make.dtype).repeat(batch, 1, heads, 1)


def revealing(make, heads=2):
    """With these Q, K and V, the output is the matrix of weights."""
    q, k, v = make.qkv(64, 64, heads=heads)
    return q.zero_(), k, indicator(make, v.shape).requires_grad_()


def assert_dv_is_out_transposed(out, dv):
    tolerance = 2 * oracle.allowed_error(out.dtype, 0)  # each of the two has its own rounding
    torch.testing.assert_close(dv, out.transpose(1, 3), rtol=tolerance, atol=0)


def assert_mask_of(seed, probability, out):
    assert torch.equal(out.transpose(1, 2) != 0, philox.gains(seed, probability, out, out) != 0)


def seeded_problem(device):
    make = Maker(device, torch.bfloat16)
    q, k, v = make.qkv(201, 270, batch=2, heads=4, kv_heads=2)
    inputs = Inputs(q.zero_(), k, v, dropout_seed=make.integers([SEED], torch.int64))
    return make, inputs, Options(dropout=0.3), philox.gains(SEED, 0.3, q, k) != 0


def test_the_forward_mask_is_the_same_on_every_tiling(path):
    make, inputs, options, is_kept = seeded_problem(path.device)
    weights = [
        _torch.attention(
            inputs._replace(v=indicator(make, inputs.v.shape, start)), options, False, False
        )[0]
        for start in range(0, 270, 64)
    ]
    assert torch.equal(torch.cat(weights, dim=-1)[..., :270].transpose(1, 2) != 0, is_kept)


def test_the_backward_mask_is_the_same_on_every_tiling(backward_path):
    make, inputs, options, is_kept = seeded_problem(backward_path.device)
    inputs = inputs._replace(k=make.normal(2, 270, 4, 64), v=make.normal(2, 270, 4, 64))
    out, _, state = _torch.attention(inputs, options, False, True)
    wanted = [name in "qkv" for name in Inputs._fields]
    weights = [
        _torch.attention_backward(
            inputs, options, wanted, out, state, indicator(make, out.shape, start), None
        ).v
        for start in range(0, 201, 64)
    ]
    assert torch.equal(torch.cat(weights, dim=-1)[..., :201].permute(0, 2, 3, 1) != 0, is_kept)


@pytest.mark.parametrize("packed", [False, True])
def test_results_and_gradients_follow_the_mask(each_backward, packed):
    make = each_backward
    arguments = named(make.qkv(150, 201, batch=None if packed else 2, heads=2, kv_heads=1))
    arguments |= {"causal": True, "dropout": 0.2}
    if packed:
        arguments |= {"q_offsets": make.offsets([13, 137]), "k_offsets": make.offsets([51, 150])}
    check_both_passes(make, arguments)


def attend(q, k, v):
    return tilewise.attention(q, k, v, dropout=0.3)


def through_sdpa(q, k, v):
    tensors = (x.transpose(1, 2) for x in (q, k, v))
    return tilewise.scaled_dot_product_attention(*tensors, dropout_p=0.3).transpose(1, 2)


def through_varlen(q, k, v):
    offsets = torch.tensor([0, 64], device=q.device)
    return flash_attn_varlen_func(q[0], k[0], v[0], offsets, offsets, 64, 64, 0.3)[None]


FORMS = {
    "eager": attend,
    "checkpointed": lambda *tensors: checkpoint(attend, *tensors, use_reentrant=False),
    "reentrant": lambda *tensors: checkpoint(attend, *tensors, use_reentrant=True),
    "compiled": lambda *tensors: torch.compile(attend, backend="aot_eager", fullgraph=True)(
        *tensors
    ),
    "sdpa": through_sdpa,
    "flash_attn": lambda *tensors: flash_attn_func(*tensors, 0.3),
    "varlen": through_varlen,
}


@pytest.mark.parametrize("form", FORMS)
def test_backward_drops_what_forward_dropped(make, form):
    outs = []
    for _ in range(2):
        q, k, v = revealing(make)
        seed = next_seed(make.device)
        out = FORMS[form](q, k, v)
        torch.rand(1, device=make.device)  # the generator moves on between the passes
        out.backward(v.detach())
        assert_mask_of(seed, 0.3, out)
        assert_dv_is_out_transposed(out, v.grad)
        outs.append(out)
    assert not torch.equal(*outs)


@pytest.mark.gpu
def test_each_replay_of_a_graph_drops_other_weights():
    q, k, v = revealing(Maker("cuda", torch.bfloat16))

    def step():
        leaf = v.detach().requires_grad_()
        out = attend(q, k, leaf)
        return out.detach(), *torch.autograd.grad(out, leaf, v.detach())

    step()
    graph, masks = torch.cuda.CUDAGraph(), set()
    with torch.cuda.graph(graph):
        out, dv = step()
    for _ in range(3):
        graph.replay()
        assert_dv_is_out_transposed(out, dv)
        assert (out == 0).double().mean().item() == pytest.approx(0.3, abs=0.03)
        masks.add((out == 0).cpu().numpy().tobytes())
    assert len(masks) == 3


def test_one_weight_in_a_thousand(make):
    out = tilewise.attention(*revealing(make, heads=1024), dropout=0.001)
    assert 0.0009 < (out == 0).sum().item() / out.numel() < 0.0011


def test_neighbouring_weights_are_dropped_independently():
    signs = (
        philox.gains(SEED, 0.5, *Maker("cpu", torch.float32).qkv(128, 128, batch=8, heads=8)[:2])
        - 1
    )
    limit = 5 / signs.numel() ** 0.5
    for axis, step in [(0, 1), (1, 1), (2, 1), (2, 8), (2, 16), (3, 1), (3, 8), (3, 16)]:
        assert abs((signs * signs.roll(step, axis)).mean()) < limit


def test_a_probability_of_one_drops_everything(make):
    tensors = [tensor.requires_grad_() for tensor in make.qkv(300, 700, heads=2)]
    out = tilewise.attention(*tensors, dropout=1)
    assert not out.any()
    for gradient in torch.autograd.grad(out, tensors, torch.ones_like(out)):
        assert not gradient.any()


def test_manual_seed_repeats_a_mask_and_no_dropout_draws_nothing(make):
    tensors = make.qkv(64, 64)
    torch.manual_seed(5)
    first = attend(*tensors)
    torch.manual_seed(5)
    tilewise.attention(*tensors, dropout=0.0)
    assert torch.equal(attend(*tensors), first)


def test_numpy_follows_its_own_generator():
    arrays = [tensor.detach().numpy() for tensor in revealing(Maker("cpu", torch.float32))]
    np.random.seed(3)
    seeds = np.random.randint(2**63 - 1, size=2, dtype=np.int64).tolist()
    np.random.seed(3)
    for seed in seeds:
        assert_mask_of(seed, 0.3, torch.from_numpy(attend(*arrays)))


@pytest.mark.parametrize(
    ("dropout", "error", "message"),
    [
        (-0.1, ValueError, r"dropout is -0\.1.*0 to 1"),
        (1.5, ValueError, r"dropout is 1\.5.*0 to 1"),
        (float("nan"), ValueError, "dropout is nan"),
        (None, TypeError, "dropout is a NoneType; it must be a number"),
        ("0.1", TypeError, "dropout is a str"),
        (torch.tensor(0.1), TypeError, "dropout is a tensor"),
    ],
)
def test_a_wrong_probability_is_named(dropout, error, message):
    with pytest.raises(error, match=message):
        tilewise.attention(*Maker("cpu", torch.float32).qkv(2, 2), dropout=dropout)
