"""Inputs that have broken other kernels' attention over pages, on every path."""

import math

import pytest
import torch

import oracle
import paths
import tilewise
from inputs import Maker, assert_rows
from paged_inputs import FLOAT8, Sequences, attend, bits


def test_more_splits_than_keys(each_paged):
    with each_paged.path.forced(splits=8):
        assert_rows(attend(Sequences.probe(each_paged, 1, 3).paged())[0], [2])


@pytest.mark.parametrize("splits", [1, 2, 3, 8])
def test_a_sink_counts_once_however_keys_are_split(each_paged, splits):
    sinks = each_paged.full(1, value=0)
    long = Sequences.random(each_paged, [1, 2], [1500, 700])
    with each_paged.path.forced(splits):
        out, lse = attend(Sequences.probe(each_paged, 1, 3).paged(), sinks=sinks)
        long.check(sinks=each_paged.full(4, value=7))
    assert_rows(out, [1.5])
    assert lse.item() == pytest.approx(math.log(4))


@pytest.mark.parametrize(("window", "mean"), [(None, 10), ((2, 0), 18), ((4, 0), 17)], ids=str)
def test_unused_slots_change_no_bit(each_paged, window, mean):
    q, k, v = each_paged.probe(1, 19)
    table, lengths = each_paged.integers([5, 2, 0])[None], each_paged.integers([19])
    first = 16 if window == (2, 0) else 0  # page 5 is then wholly behind the window

    def over_a_pool_of(filler):
        k_pages, v_pages = each_paged.full(2, 8, 16, 1, 64, value=filler)
        slots = each_paged.integers([*range(80, 96), 32, 33, 34])[first:]
        tilewise.append_kv(k[0, first:], v[0, first:], k_pages, v_pages, slots=slots)
        return tilewise.paged_attention(q, k_pages, v_pages, table, lengths, window=window)

    assert_rows(over_a_pool_of(math.nan), [mean])
    assert torch.equal(over_a_pool_of(math.nan), over_a_pool_of(0))


@pytest.mark.parametrize("queries", [1, 3, 150])
def test_pages_behind_a_window_may_hold_nan_or_be_gone(each_paged, queries):
    sequences = Sequences.random(each_paged, [queries], [500])
    expectation = sequences.expectation(window=(100, 0))
    for rows in (sequences.k, sequences.v):
        rows[: (500 - queries - 100) // 16 * 16] = math.nan
    for inputs in (sequences.paged(), sequences.paged(left=100)):
        expectation.check(*attend(inputs, window=(100, 0)))


def test_causal_aligns_bottom_right(each_paged):
    assert_rows(attend(Sequences.probe(each_paged, 2, 5).paged(4), causal=True)[0], [2.5, 3])
    out, _ = attend(Sequences.probe(each_paged, 5, 2).paged(4), causal=True)
    assert_rows(out, [0, 0, 0, 1, 1.5])


def test_sequences_without_queries_or_keys(each_paged):
    out, lse = Sequences.random(each_paged, [0, 3, 1, 0, 20, 200], [5, 0, 0, 0, 40, 0]).check()
    assert not out[:4].any()
    assert (lse[:, :4] == -math.inf).all()


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("queries", [1, 40])
def test_huge_scores_that_tie_across_splits(paged_path, queries, sign):
    sequences = Sequences.random(Maker(paged_path.device, torch.bfloat16), [queries], [1200])
    sequences.q.fill_(512)
    sequences.k.fill_(1024 * sign - 256)
    winners = [3, 4, 5, 700, 1199]
    sequences.k[winners] = 1024 * sign
    with paged_path.forced(splits=3):
        out, _ = attend(sequences.paged())
    means = sequences.v[winners].double().mean(dim=0).repeat_interleave(2, dim=0)
    assert oracle.relative_error(out, means.expand(out.shape)) <= oracle.allowed_error(out.dtype, 0)


def test_nan_reaches_only_the_rows_that_depend_on_it(each_paged):
    sequences = Sequences.random(each_paged, [1, 1, 1, 2], [300, 300, 300, 300])
    sequences.k[17, 0, 5] = sequences.v[300 + 299, 1] = sequences.q[3, 2, 0] = math.nan
    is_nan = attend(sequences.paged())[0].isnan()
    assert torch.equal(is_nan.any(dim=-1), is_nan.all(dim=-1))
    assert is_nan.any(dim=-1).nonzero().tolist() == [[0, 0], [0, 1], [1, 2], [1, 3], [3, 2]]


def test_every_float8_number_is_read_exactly(paged_path):
    make = Maker(paged_path.device, torch.bfloat16)
    v_pages = make.integers(range(256), torch.uint8).view(FLOAT8).view(4, 1, 1, 64)
    k_pages = torch.zeros_like(bits(v_pages)).view(FLOAT8)
    out = tilewise.paged_attention(make.normal(4, 1, 1, 64), k_pages, v_pages, None, None)
    torch.testing.assert_close(out, v_pages.to(out.dtype), rtol=0, atol=0, equal_nan=True)


def test_a_long_float8_sum_loses_nothing(paged_path):
    make = Maker(paged_path.device, torch.bfloat16)
    v_pages = make.full(8192, 16, 1, 64, value=1)
    v_pages[4096:] = 2
    v_pages, table = v_pages.to(FLOAT8), make.integers(range(8192))[None]
    with paged_path.forced(splits=1):
        out = tilewise.paged_attention(
            make.full(1, 1, 1, 64, value=0), v_pages, v_pages, table, make.integers([131_072])
        )
    assert_rows(out, [1.5])


@pytest.mark.parametrize(
    ("sequences", "queries", "heads", "pages", "page_size", "columns"),
    [
        (0, 1, 2, 3, 16, 2),
        (2, 0, 2, 3, 16, 2),
        (2, 1, 0, 3, 16, 2),
        (2, 1, 2, 0, 16, 2),
        (2, 1, 2, 3, 0, 2),
        (2, 1, 2, 3, 16, 0),
        (2, 200, 2, 0, 16, 0),
    ],
)
def test_any_size_may_be_zero(make, sequences, queries, heads, pages, page_size, columns):
    q = make.normal(sequences, queries, heads, 64)
    pool = make.full(pages, page_size, 1, 64, value=math.nan)
    table = torch.zeros(sequences, columns, dtype=torch.int32, device=make.device)
    lengths = make.integers([0] * sequences)
    nothing = make.normal(sequences, 0, 1, 64)
    tilewise.append_kv(nothing, nothing, pool, pool, key_lengths=lengths, block_table=table)
    out, lse = tilewise.paged_attention(q, pool, pool, table, lengths, return_lse=True)
    assert torch.equal(out, torch.zeros_like(q))
    assert lse.shape == (sequences, heads, queries)
    assert (lse == -math.inf).all()


# The next two loop over the paths themselves, so that their large inputs exist only once.
def test_a_batch_beyond_a_grid_dimension(device):
    make, batch = Maker(device, torch.bfloat16), 65_537
    q, k, v = make.qkv(1, 2, batch=batch)
    k_pages, v_pages = make.full(2, 2 * batch, 1, 1, 64, value=math.nan)
    table = make.integers(reversed(range(2 * batch))).view(batch, 2)
    lengths = make.integers([0] * batch)
    tilewise.append_kv(k, v, k_pages, v_pages, key_lengths=lengths, block_table=table)
    expectation = oracle.Expectation(q, k, v)
    for path in paths.runnable_paths(device, paths.PAGED_PATHS):
        with path.forced():
            expectation.check(
                *tilewise.paged_attention(q, k_pages, v_pages, table, lengths + 2, return_lse=True)
            )


@pytest.mark.parametrize("queries", [1, 40])
def test_a_pool_of_four_billion_elements(device, queries):
    make, pages = Maker(device, torch.bfloat16), 2**20 + 2
    k_pages, v_pages = torch.empty(pages, 2, 16, 2, 64, dtype=make.dtype, device=device).unbind(1)
    q, k, v = make.qkv(queries, 60, heads=16, kv_heads=2)
    table = make.integers([pages - 1, 1, 2**19 + 1, pages - 2])[None]
    tilewise.append_kv(k, v, k_pages, v_pages, key_lengths=make.integers([0]), block_table=table)
    assert torch.equal(v_pages[-1], v[0, :16])
    expectation, lengths = oracle.Expectation(q, k, v), make.integers([60])
    for path in paths.runnable_paths(device, paths.PAGED_PATHS):
        with path.forced():
            expectation.check(
                *tilewise.paged_attention(q, k_pages, v_pages, table, lengths, return_lse=True)
            )
    del k_pages, v_pages
    torch.cuda.empty_cache()  # other test processes share the card
