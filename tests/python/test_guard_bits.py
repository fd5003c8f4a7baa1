"""The bits of a 16-bit output that the state keeps for backward."""

import pytest
import torch

import gradient_oracle
import oracle
from inputs import Maker
from paths import name_of
from tilewise import _torch, _torch_operators
from tilewise._call import Inputs, Options
from training import named

WANTED = [name in ("q", "k", "v") for name in Inputs._fields]


@pytest.fixture(params=[torch.bfloat16, torch.float16], ids=name_of)
def dtype(request):
    return request.param


def offset_inputs(make, value_dim):
    """What the keys have in common magnifies any error of delta; the values' offset rounds O."""
    q, k, v = make.qkv(130, 700, batch=2, heads=2, kv_heads=1, value_dim=value_dim)
    q[..., 0], k[..., 0] = 0, 64
    return Inputs(q / 4, k, v + 4), make.normal(2, 130, 2, value_dim)


def dq_from(inputs, out, state, d_out):
    options = Options(deterministic=True)
    return _torch.attention_backward(inputs, options, WANTED, out, state, d_out, None).q


@pytest.mark.parametrize("value_dim", [64, 37])
def test_they_remove_most_of_the_error_that_rounding_leaves(backward_path, dtype, value_dim):
    inputs, d_out = offset_inputs(Maker(backward_path.device, dtype), value_dim)
    exact = gradient_oracle.Expectation(named(inputs[:3]), d_out).exact["q"]
    out, _, state = _torch.attention(inputs, Options(), False, True)
    assert state.isfinite().all()
    with_them, without = (
        oracle.relative_error(dq_from(inputs, out, given, d_out), exact)
        for given in (state, state[..., :2])
    )
    assert with_them < without / 3


def test_a_state_may_have_any_strides(device, dtype):
    inputs, d_out = offset_inputs(Maker(device, dtype), 64)
    out, _, state = _torch.attention(inputs, Options(), False, True)
    expected, found, without = (
        dq_from(inputs, out, given, d_out).double()
        for given in (state, state.mT.contiguous().mT, state[..., :2])
    )
    assert oracle.relative_error(found, expected) < oracle.relative_error(without, expected) / 10


def test_a_state_of_another_width_is_refused(device, dtype):
    inputs, d_out = offset_inputs(Maker(device, dtype), 64)
    out, _, state = _torch.attention(inputs, Options(), False, True)
    with pytest.raises(ValueError, match=r"state has shape \(2, 2, 130, 17\).*130, 18\)"):
        dq_from(inputs, out, state[..., :-1], d_out)


def test_a_graph_from_before_them_gets_two_columns(device, dtype):
    inputs, _ = offset_inputs(Maker(device, dtype), 64)
    arguments = _torch_operators.flatten(inputs, Options(), True)
    whole, narrow = (torch.ops.tilewise.attention(*each)[2] for each in (arguments, arguments[:-1]))
    assert whole.shape[-1] == 18
    assert torch.equal(narrow, whole[..., :2])
    torch.library.opcheck(_torch_operators.attention, arguments[:-1], test_utils="test_faketensor")
