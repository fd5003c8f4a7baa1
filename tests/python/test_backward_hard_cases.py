"""Inputs that have broken other attention kernels' gradients, on every path."""

import math

import pytest
import torch

import gradient_oracle
import oracle
import paths
import tilewise
from inputs import Maker, assert_rows
from training import check_gradients, gradients, named, ones_like_out, random_d_out


@pytest.fixture
def each(each_backward):
    return each_backward


def gradients_of_sum(arguments):
    return gradients(arguments, ones_like_out(arguments))


def test_a_row_hidden_by_a_boolean_mask_has_no_gradient(each):
    mask = each.integers([1, 0, 1]).bool()[:, None].repeat(1, 4)
    found = gradients_of_sum(named(each.probe(3, 4), mask=mask))
    assert_rows(found["v"], [0.5] * 4)
    assert not found["q"][:, 1].any()
    assert not found["k"].any()
    assert found["q"].isfinite().all()


def test_a_bias_may_hide_the_first_tiles_of_a_row(backward_path):
    make = Maker(backward_path.device, torch.bfloat16)
    position = torch.arange(1100, device=make.device)
    age = position[:, None] - position
    hidden = (age < 0) | (age > 3)
    bias = make.full(1100, 1100, value=0).masked_fill(hidden, -math.inf)
    arguments = named(make.qkv(1100, 1100), bias=bias)
    found = check_gradients(arguments, random_d_out(make, arguments))
    assert not found["bias"][hidden].any()


def test_the_most_negative_bias_everywhere_hides_nothing(each):
    bias = each.full(2, 4, value=torch.finfo(each.dtype).min)
    found = gradients_of_sum(named(each.probe(2, 4), bias=bias))
    assert_rows(found["v"], [0.5] * 4)
    assert_rows(found["bias"].T[None, :, None], [-24, -8, 8, 24])


def test_causal_aligns_bottom_right(each):
    assert_rows(gradients_of_sum(named(each.probe(2, 5), causal=True))["v"], [0.45] * 4 + [0.2])
    found = gradients_of_sum(named(each.probe(5, 2), causal=True))
    assert_rows(found["v"], [1.5, 0.5])
    assert not found["q"][:, :4].any()


@pytest.mark.parametrize("splits", [1, 3])
def test_seven_heads_share_one_causal_kv_head(each, splits):
    arguments = named(each.qkv(200, 200, heads=7, kv_heads=1), causal=True)
    with each.path.forced(splits):
        check_gradients(arguments, random_d_out(each, arguments))


def test_hugely_negative_scores(backward_path):
    q, k, v = Maker(backward_path.device, torch.bfloat16).probe(2, 3)
    arguments = named((q.fill_(512), k.fill_(-1024), v))
    assert_rows(check_gradients(arguments, ones_like_out(arguments))["v"], [2 / 3] * 3)


def test_float16_overflows_neither_in_scores_nor_in_sums(backward_path):
    make = Maker(backward_path.device, torch.float16)
    q, k, v = make.probe(2, 3)
    arguments = named((q.fill_(256), k.fill_(256), v))
    assert_rows(check_gradients(arguments, ones_like_out(arguments))["v"], [2 / 3] * 3)
    q, k, v = make.probe(2, 4096)
    arguments = named((q, k, v.fill_(1000)))
    assert_rows(check_gradients(arguments, ones_like_out(arguments))["v"], [2 / 4096] * 4096)


def test_nan_in_a_query_stays_in_its_row_of_dq(each):
    q, k, v = each.qkv(4, 4)
    q[0, 2, 0, 5] = math.nan
    found = gradients(named((q, k, v)), each.normal(*q.shape))
    assert found["q"][0, 2].isnan().all()
    assert found["q"][0, [0, 1, 3]].isfinite().all()
    assert found["k"].isnan().all()
    assert found["v"].isnan().all()


def test_packed_sequences_without_queries_or_keys(each):
    offsets = {"q_offsets": each.offsets([0, 3, 2]), "k_offsets": each.offsets([5, 0, 4])}
    arguments = named(each.qkv(5, 9, batch=None, heads=8), **offsets)
    found = check_gradients(arguments, random_d_out(each, arguments))
    assert not found["q"][:3].any()
    assert not found["k"][:5].any()
    assert not found["v"][:5].any()


def test_merging_two_empty_results(each):
    out = each.full(1, 3, 1, 64, value=0).requires_grad_()
    lse_dtype = torch.promote_types(each.dtype, torch.float32)
    lse = torch.full((1, 1, 3), -math.inf, dtype=lse_dtype, device=each.device, requires_grad=True)
    merged = tilewise.merge((out, lse), (out, lse))
    for gradient in torch.autograd.grad(merged, (out, lse), [torch.ones_like(x) for x in merged]):
        assert not gradient.any()


def test_more_splits_than_keys(each):
    with each.path.forced(splits=8):
        assert_rows(gradients_of_sum(named(each.probe(1, 3)))["v"], [1 / 3] * 3)


@pytest.mark.parametrize("splits", [1, 2, 8])
def test_a_sink_counts_once_however_keys_are_split(each, splits):
    with each.path.forced(splits):
        found = gradients_of_sum(named(each.probe(1, 3), sinks=each.full(1, value=0)))
    assert_rows(found["v"], [0.25] * 3)
    assert found["sinks"].item() == pytest.approx(-0.25 * 1.5 * 64)


def test_a_loss_on_the_lse_alone(each):
    q, k, v = each.qkv(1, 2, dim=1)
    k[0, :, 0, 0] = each.integers([1, 3])
    found = gradients(named((q.zero_(), k, v), scale=1), None, each.full(1, 1, 1, value=1))
    assert_rows(found["q"], [2])
    assert not found["v"].any()


def test_only_the_bias_needs_a_gradient(each):
    q, k, v = (tensor[..., :1].contiguous() for tensor in each.probe(1, 2))
    wide = torch.promote_types(each.dtype, torch.float32)
    bias = torch.tensor([[0, math.log(3)]], dtype=wide, device=each.device, requires_grad=True)
    tilewise.attention(q, k, v, bias=bias).backward()
    assert bias.grad[0].tolist() == pytest.approx(
        [-0.1875, 0.1875], rel=8 * oracle.allowed_error(wide, 0)
    )


# The next two loop over the paths themselves, so that their large inputs exist only once.
def check_on_every_path(device, arguments, d_out, expectation):
    for path in paths.runnable_paths(device, paths.BACKWARD_PATHS):
        with path.forced():
            expectation.check(gradients(arguments, d_out))


@pytest.mark.parametrize("many", ["batch", "heads"])
def test_counts_beyond_a_grid_dimension(device, many):
    make = Maker(device, torch.bfloat16)
    arguments = named(make.qkv(2, 2, dim=64 if device == "cuda" else 2, **{many: 65_537}))
    d_out = random_d_out(make, arguments)
    check_on_every_path(device, arguments, d_out, gradient_oracle.Expectation(arguments, d_out))
    torch.cuda.empty_cache()  # other test processes share the card


def test_rows_a_billion_elements_apart(device):
    make = Maker(device, torch.bfloat16)
    values = (*make.qkv(5, 5), make.normal(1, 5, 1, 64))
    memory = torch.empty(4 * 2**30 + 4 * 64, dtype=torch.bfloat16, device=device)
    *qkv, d_out = (
        memory.as_strided(tensor.shape, (0, 2**30, 64, 1), 64 * index).copy_(tensor)
        for index, tensor in enumerate(values)
    )
    expectation = gradient_oracle.Expectation(named(values[:3]), values[3])
    check_on_every_path(device, named(qkv), d_out, expectation)
    del memory, qkv, d_out
    torch.cuda.empty_cache()
