"""Inputs that have broken other attention kernels, on every path."""

import math

import pytest
import torch

import oracle
import paths
import tilewise
from inputs import Maker, assert_rows, check_attention


def test_a_row_hidden_by_a_boolean_mask_is_zero(each):
    mask = each.integers([1, 0, 1]).bool()[:, None].repeat(1, 4)
    out, lse = tilewise.attention(*each.probe(3, 4), mask=mask, return_lse=True)
    assert_rows(out, [2.5, 0, 2.5])
    assert lse.flatten().tolist() == pytest.approx([math.log(4), -math.inf, math.log(4)])


def test_a_bias_may_hide_the_first_tiles_of_a_row(each):
    q, k, v = each.probe(1100, 1100)
    position = torch.arange(1100, device=each.device)
    age = position[:, None] - position
    bias = each.full(1100, 1100, value=0).masked_fill((age < 0) | (age > 3), -math.inf)
    out = tilewise.attention(q, k, v, bias=bias)
    # i - 0.5, except that bfloat16 has rounded the values above 256.
    means = v[0, :, 0, 0].double().unfold(0, 4, 1).mean(dim=1)
    assert_rows(out, [1, 1.5, 2, *means.tolist()])


def test_the_most_negative_bias_everywhere_hides_nothing(each):
    bias = each.full(2, 4, value=torch.finfo(each.dtype).min)
    assert_rows(tilewise.attention(*each.probe(2, 4), bias=bias), [2.5, 2.5])


def test_causal_aligns_bottom_right(each):
    assert_rows(tilewise.attention(*each.probe(2, 5), causal=True), [2.5, 3])
    assert_rows(tilewise.attention(*each.probe(5, 2), causal=True), [0, 0, 0, 1, 1.5])


@pytest.mark.parametrize("splits", [1, 3])
def test_seven_heads_share_one_causal_kv_head(each, splits):
    with each.path.forced(splits):
        out = tilewise.attention(*each.probe(200, 200, heads=7), causal=True)
    assert_rows(out, [(row + 2) / 2 for row in range(200)])


def test_hugely_negative_scores(path):
    q, k, v = Maker(path.device, torch.bfloat16).probe(2, 3)
    assert_rows(tilewise.attention(q.fill_(512), k.fill_(-1024), v), [2, 2])


def test_float16_overflows_neither_in_scores_nor_in_sums(path):
    make = Maker(path.device, torch.float16)
    q, k, v = make.probe(2, 3)
    assert_rows(tilewise.attention(q.fill_(256), k.fill_(256), v), [2, 2])
    q, k, v = make.probe(2, 4096)
    assert_rows(tilewise.attention(q, k, v.fill_(1000)), [1000, 1000])


def test_nan_in_a_query_stays_in_its_row(each):
    q, k, v = each.qkv(4, 4)
    q[0, 2, 0, 5] = math.nan
    out, lse = tilewise.attention(q, k, v, return_lse=True)
    assert out[0, 2].isnan().all()
    assert lse.flatten().isnan().tolist() == [False, False, True, False]
    oracle.Expectation(q[:, [0, 1, 3]], k, v).check(out[:, [0, 1, 3]])


def test_packed_sequences_without_queries_or_keys(each):
    out, lse = check_attention(
        *each.qkv(5, 9, batch=None),
        q_offsets=each.offsets([0, 3, 2]),
        k_offsets=each.offsets([5, 0, 4]),
    )
    assert not out[:3].any()
    assert (lse[:, :3] == -math.inf).all()


def test_merging_two_empty_results(each):
    empty = tilewise.attention(*each.qkv(3, 0), return_lse=True)
    for out, lse in (empty, tilewise.merge(empty, empty)):
        assert_rows(out, [0, 0, 0])
        assert (lse == -math.inf).all()


def test_more_splits_than_keys(each):
    with each.path.forced(splits=8):
        assert_rows(tilewise.attention(*each.probe(1, 3)), [2])


@pytest.mark.parametrize("splits", [1, 2, 8])
def test_a_sink_counts_once_however_keys_are_split(each, splits):
    sinks = each.full(1, value=0)
    with each.path.forced(splits):
        out, lse = tilewise.attention(*each.probe(1, 3), sinks=sinks, return_lse=True)
    assert_rows(out, [1.5])
    assert lse.item() == pytest.approx(math.log(4))


# The next two loop over the paths themselves, so that their large inputs exist only once.
@pytest.mark.parametrize("many", ["batch", "heads"])
def test_counts_beyond_a_grid_dimension(device, many):
    q, k, v = Maker(device, torch.bfloat16).qkv(2, 2, **{many: 65_537})
    expectation = oracle.Expectation(q, k, v)
    for path in paths.runnable_paths(device):
        with path.forced():
            expectation.check(*tilewise.attention(q, k, v, return_lse=True))


def test_rows_a_billion_elements_apart(device):
    values = Maker(device, torch.bfloat16).qkv(5, 5)
    memory = torch.empty(4 * 2**30 + 3 * 64, dtype=torch.bfloat16, device=device)
    q, k, v = (
        memory.as_strided(tensor.shape, (0, 2**30, 64, 1), 64 * index).copy_(tensor)
        for index, tensor in enumerate(values)
    )
    expectation = oracle.Expectation(*values)
    for path in paths.runnable_paths(device):
        with path.forced():
            expectation.check(*tilewise.attention(q, k, v, return_lse=True))
