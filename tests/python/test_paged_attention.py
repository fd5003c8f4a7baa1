"""Attention over pages: mixed batches, trees, shared prefixes and batch invariance."""

import random
from dataclasses import replace
from itertools import accumulate

import numpy as np
import pytest
import torch

import oracle
import tilewise
from inputs import Maker, assert_rows
from paged_inputs import Sequences, attend, every_feature


@pytest.fixture
def forced(paged_path):
    """Makes inputs of one type for each path."""
    return Maker(paged_path.device, torch.bfloat16, paged_path)


@pytest.mark.parametrize("float8", [False, True], ids=["plain", "float8"])
def test_decodes_and_chunks_share_a_call(forced, float8):
    q_lengths = [1, 150, 0, 1, 4, 17, 1, 33, 2]
    k_lengths = [700, 410, 9, 1, 129, 17, 16, 600, 257]
    Sequences.random(forced, q_lengths, k_lengths, float8=float8).check(causal=True)


def test_one_long_sequence_among_many_short(forced):
    k_lengths = [(index * 37) % 90 for index in range(150)]
    k_lengths[41] = 12_000
    sequences = Sequences.random(forced, [1] * 150, k_lengths)
    sequences.check(sequences.paged(packed=False))


def test_the_public_function_passes_on_every_argument(make):
    sequences = Sequences.random(make, [1, 5], [70, 40], float8=True)
    inputs = sequences.paged()
    own = {name: getattr(inputs, name) for name in ("q_offsets", "k_scale", "v_scale")}
    for options in (
        every_feature(make) | {"window": (20, 2), "scale": 0.3},
        {"tree_mask": make.coin(6, 5, probability=0.5), "causal": True, "batch_invariant": True},
    ):
        out = torch.full_like(inputs.q, torch.nan).transpose(0, 1).contiguous().transpose(0, 1)
        result = tilewise.paged_attention(*inputs[:5], return_lse=True, out=out, **own, **options)
        assert result[0] is out
        sequences.expectation(**options).check(*result)


def test_without_a_table_each_sequence_has_one_page(make):
    q, k, v = make.qkv(3, 100, batch=4, heads=4, kv_heads=2)
    lengths = make.integers([100, 7, 55])
    oracle.Expectation(q, k, v).check(tilewise.paged_attention(q, k, v, None, None))
    oracle.Expectation(q[:3], k[:3], v[:3], key_lengths=lengths).check(
        tilewise.paged_attention(q[:3], k, v, None, lengths)
    )


@pytest.mark.parametrize("missing", ["k_scale", "v_scale"])
def test_a_missing_scale_is_one(make, missing):
    sequences = Sequences.random(make, [1, 20], [70, 40], float8=True)
    replace(sequences, q=sequences.q / 16, **{missing: None}).check()


def test_numpy_arrays_with_negative_strides():
    make = Maker("cpu", torch.float32)
    q, k, v = make.qkv(2, 10, heads=8, kv_heads=2)
    k_pages, v_pages = np.full((2, 4, 4, 2, 64), np.nan, np.float32)[:, ::-1, ::-1]
    table, lengths = np.array([[0, 3, 1]])[:, ::-1], np.array([0])
    tilewise.append_kv(
        k.numpy(), v.numpy(), k_pages, v_pages, key_lengths=lengths, block_table=table
    )
    out = tilewise.paged_attention(q.numpy(), k_pages, v_pages, table, lengths + 10)
    oracle.Expectation(q, k, v).check(torch.from_numpy(out))


def ancestors(make, parents):
    mask = torch.eye(len(parents), dtype=torch.bool)
    for node, parent in enumerate(parents[1:], start=1):
        mask[node] |= mask[parent]
    return mask.to(make.device)


@pytest.mark.parametrize("causal", [False, True])
def test_a_drafted_token_sees_the_prefix_and_its_ancestors(each_paged, causal):
    """Keys 1 to 14 are the prefix. 15 is the root, 16 and 17 its children, and 18 is 16's."""
    tree_mask = ancestors(each_paged, [None, 0, 0, 1])
    out, _ = attend(Sequences.probe(each_paged, 4, 18).paged(), tree_mask=tree_mask, causal=causal)
    assert_rows(out, [120 / 15, 136 / 16, 137 / 16, 154 / 17])


@pytest.mark.parametrize("nodes", [7, 64, 200])
def test_large_trees(forced, nodes):
    rng = random.Random(nodes)
    trees = [[None, *(rng.randrange(node) for node in range(1, nodes))] for _ in range(3)]
    tree_mask = torch.stack([ancestors(forced, parents) for parents in trees])
    sequences = Sequences.random(forced, [nodes] * 3, [nodes, nodes + 125, nodes + 900])
    sequences.check(sequences.paged(packed=False), tree_mask=tree_mask, causal=True)


def with_shared_prefixes(sequences, groups, page_size=16, **paging):
    """`groups` maps a number of keys to the sequences that start with the same that many."""
    count, firsts = len(sequences.k_lengths), list(accumulate(sequences.k_lengths, initial=0))
    whole_pages = {keys: -(-keys // page_size) for keys in groups}
    for keys, (leader, *others) in groups.items():
        rows = whole_pages[keys] * page_size
        for member in others:
            for x in (sequences.k, sequences.v):
                x[firsts[member] : firsts[member] + rows] = x[firsts[leader] :][:rows]
    inputs = sequences.paged(page_size, **paging)

    alone = [index for index in range(count) if all(index not in x for x in groups.values())]
    shared, places = [0] * count, [(index, 0, 0) for index in alone[:1]]
    for keys, members in groups.items():
        columns = slice(whole_pages[keys])
        inputs.block_table[members, columns] = inputs.block_table[members[0], columns].clone()
        places += [(member, len(places), len(places) + len(members)) for member in members]
        for member in members:
            shared[member] = keys
    places += [(index, 0, 0) for index in alone[1:]]
    rows = [(keys, *place) for keys, place in zip(shared, places, strict=True)]
    return inputs._replace(shared_prefixes=sequences.make.integers(rows))


GROUPS = {720: [7, 0, 4, 9], 283: [8, 2], 48: [3, 10, 5]}
K_LENGTHS = [721, 500, 289, 49, 1100, 300, 0, 750, 420, 736, 64, 333]


@pytest.mark.parametrize(
    "kind", ["plain", "float8", "features", "tree", "right_window", "huge_scores", "odd_pages"]
)
def test_shared_prefixes_change_no_result(forced, kind):
    q_lengths = [1, 40, *[1] * 9, 3]
    sequences = Sequences.random(forced, q_lengths, K_LENGTHS, float8=kind == "float8")
    options = {
        "features": every_feature(forced),
        "tree": {"tree_mask": forced.coin(sum(q_lengths), 40, probability=0.5)},
        "right_window": {"window": (None, 2)},
        "huge_scores": {"scale": 1e4},
    }.get(kind, {"causal": True})
    inputs = with_shared_prefixes(sequences, GROUPS, 3 if kind == "odd_pages" else 16)
    sequences.check(inputs, **options)


@pytest.mark.parametrize(("members", "group"), [(2, 1), (70, 4), (9, 40)])
def test_a_whole_batch_shares_a_prefix(forced, members, group):
    k_lengths = [401 + (index * 53) % 100 for index in range(members)]
    sequences = Sequences.random(forced, [1] * members, k_lengths, heads=2 * group)
    sequences.check(with_shared_prefixes(sequences, {400: list(range(members))}, packed=False))


@pytest.mark.parametrize("obstacle", ["window", "slopes", "padding", "batch_invariant"])
def test_the_hint_is_dropped_where_members_differ(make, obstacle):
    sequences = Sequences.random(make, [1] * 12, K_LENGTHS)
    inputs = with_shared_prefixes(sequences, GROUPS)
    options = {
        "window": {"window": (200, 0)},
        "slopes": {"alibi_slopes": make.normal(12, 4, dtype=torch.float32).abs() / 64},
        "batch_invariant": {"batch_invariant": True},
    }.get(obstacle, {})
    if obstacle == "padding":
        inputs = inputs._replace(key_starts=inputs.key_lengths // 3)
    unhinted = attend(inputs._replace(shared_prefixes=None), **options)
    torch.testing.assert_close(attend(inputs, **options), unhinted, rtol=0, atol=0)


class TestBatchInvariance:
    LENGTH = 330

    @pytest.fixture(params=["plain", "float8", "features"])
    def assert_same_bits(self, request, forced):
        """Computes rows [begin, end) of one sequence amid others, and compares with the whole."""
        float8 = request.param == "float8"
        own = Sequences.random(forced, [self.LENGTH], [self.LENGTH], heads=8, float8=float8)
        options = {"causal": True, "batch_invariant": True}
        if request.param == "features":
            options |= every_feature(forced, 8) | {"window": (150, 0)}
        whole = own.check(**options)

        def compare(begin, end, before=(), after=(), **paging):
            shapes = [*before, (end - begin, end), *after]
            q_lengths, k_lengths = map(list, zip(*shapes, strict=True))
            batch = Sequences.random(forced, q_lengths, k_lengths, heads=8, float8=float8)
            first_row, first_key = sum(q_lengths[: len(before)]), sum(k_lengths[: len(before)])
            rows, keys = (
                slice(first_row, first_row + end - begin),
                slice(first_key, first_key + end),
            )
            batch.q[rows], batch.k[keys], batch.v[keys] = own.q[begin:end], own.k[:end], own.v[:end]
            batch = replace(batch, k_scale=own.k_scale, v_scale=own.v_scale)
            out, lse = attend(batch.paged(**paging), **options)
            assert torch.equal(out[rows], whole[0][begin:end]), (begin, end)
            assert torch.equal(lse[:, rows], whole[1][:, begin:end]), (begin, end)

        return compare

    def test_neighbours_and_order(self, assert_same_bits):
        others = [(1, 3000), (130, 200), (0, 5), (3, 64)]
        for begin in (0, 300, self.LENGTH - 1):
            assert_same_bits(begin, self.LENGTH, before=others)
            assert_same_bits(begin, self.LENGTH, before=others[2:], after=others[:2])
        assert_same_bits(self.LENGTH - 1, self.LENGTH, after=[(1, 40)] * 140, packed=False)

    def test_pages(self, assert_same_bits):
        for page_size, layout in [(1, "contiguous"), (3, "odd_start"), (256, "heads_first")]:
            for begin in (0, self.LENGTH - 1):
                assert_same_bits(begin, self.LENGTH, page_size=page_size, layout=layout)

    def test_chunks(self, assert_same_bits):
        for begin, end in [(0, 7), (7, 9), (9, 128), (128, 129), (129, 260), (260, self.LENGTH)]:
            assert_same_bits(begin, end)

    def test_token_by_token(self, assert_same_bits):
        for token in [*range(3), *range(62, 66), *range(126, 130), *range(149, 153), 255, 256]:
            assert_same_bits(token, token + 1, packed=token % 2 == 0)
