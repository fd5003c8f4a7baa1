"""tilewise.append_kv, against a plain loop in float64."""

import math

import pytest
import torch

import paths
import tilewise
from inputs import Maker, laid_out
from paged_inputs import FLOAT8, POOL_LAYOUTS, bits, pools_laid_out, rotated, table_laid_out

TYPES = [
    *(("cpu", dtype) for dtype in paths.CPU_DTYPES),
    *(pytest.param(("cuda", x), marks=pytest.mark.gpu) for x in (torch.bfloat16, torch.float16)),
]


def name_of(pair):
    return f"{pair[0]}-{paths.name_of(pair[1])}"


@pytest.fixture(params=TYPES, ids=name_of)
def typed(request):
    return Maker(*request.param)


def nan_pools(make, pages, page_size, kv_heads, dim=64, value_dim=64, dtype=None):
    return tuple(
        make.full(pages, page_size, kv_heads, size, value=math.nan).to(dtype or make.dtype)
        for size in (dim, value_dim)
    )


def expected_pool(pool, rows, slots):
    """In float64, with NaN in every slot that is not written."""
    expected = rows.new_full(pool.shape, math.nan, dtype=torch.float64).flatten(0, 1)
    for slot, row in zip(slots, rows.flatten(0, -3), strict=True):
        if slot >= 0:
            expected[slot] = row
    return expected.view(pool.shape)


def assert_holds(pool, rows, slots):
    expected = expected_pool(pool, rows, slots)
    torch.testing.assert_close(pool.double(), expected, rtol=0, atol=0, equal_nan=True)


def assert_rounded_once(actual, exact):
    """Half a unit of the last place, and what arithmetic on numbers of this size adds."""
    arithmetic = torch.finfo(torch.float64 if actual.dtype == torch.float64 else torch.float32)
    stored = torch.finfo(actual.dtype)
    slack = 2 * arithmetic.eps * exact.nan_to_num().abs().max().item()
    if actual.dtype == FLOAT8:
        exact = exact.clamp(-448, 448)
    tolerances = {"rtol": stored.eps / 2, "atol": slack + stored.tiny * stored.eps / 2}
    torch.testing.assert_close(actual.double(), exact, equal_nan=True, **tolerances)


def slots_of(table, lengths, tokens, page_size):
    return [
        table[index][row // page_size] * page_size + row % page_size
        for index, (used, count) in enumerate(zip(lengths, tokens, strict=True))
        for row in range(used, used + count)
    ]


def angle_tables(make, positions, pairs, dtype=torch.float32):
    angles = make.normal(positions, pairs, dtype=torch.float64) * 3
    return {"rotary_cos": angles.cos().to(dtype), "rotary_sin": angles.sin().to(dtype)}


def test_a_negative_slot_is_skipped(typed):
    _, k, v = typed.qkv(0, 3, batch=None, heads=2)
    k_pages, v_pages = nan_pools(typed, 4, 4, 2)
    assert tilewise.append_kv(k, v, k_pages, v_pages, slots=typed.integers([11, -1, -1])) is None
    assert_holds(k_pages, k, [11, -1, -1])
    assert_holds(v_pages, v, [11, -1, -1])


def test_a_full_table_leaves_the_pool_alone(make, monkeypatch):
    _, k, v = make.qkv(0, 2, heads=2)
    pools, table = nan_pools(make, 4, 4, 2), make.integers([[3, 1]])
    for used in (7, 8):  # with 7, the first of the two tokens would fit
        where = {"key_lengths": make.integers([used]), "block_table": table}
        if make.device == "cuda":
            monkeypatch.setenv("TILEWISE_CHECK", "0")
            tilewise.append_kv(k, v, *pools, **where)
            monkeypatch.setenv("TILEWISE_CHECK", "1")
        with pytest.raises(
            ValueError, match=rf"key_lengths\[0\] is {used}.*no room for 2.*8 slots"
        ):
            tilewise.append_kv(k, v, *pools, **where)
    assert all(pool.isnan().all() for pool in pools)


@pytest.mark.parametrize("layout", POOL_LAYOUTS)
@pytest.mark.parametrize(("dim", "value_dim"), [(64, 64), (37, 250)])
def test_rows_follow_the_table_in_any_layout(make, layout, dim, value_dim):
    table, lengths = [[-1, 6, 0, 3], [5, 2, 99, -1]], [4, 0]
    _, k, v = make.qkv(0, 6, batch=2, heads=3, dim=dim, value_dim=value_dim)
    k_pages, v_pages = pools_laid_out(*nan_pools(make, 7, 3, 3, dim, value_dim), layout)
    rows_layout = "contiguous" if layout.startswith("kv") else layout
    key_lengths = make.integers(lengths, torch.int64)
    tilewise.append_kv(
        *(laid_out(x, rows_layout) for x in (k, v)),
        k_pages,
        v_pages,
        key_lengths=key_lengths,
        block_table=table_laid_out(make.integers(table), "transposed"),
    )
    slots = slots_of(table, lengths, [6, 6], 3)
    assert_holds(k_pages, k, slots)
    assert_holds(v_pages, v, slots)
    assert key_lengths.tolist() == lengths


@pytest.mark.parametrize("interleaved", [False, True], ids=["halves", "interleaved"])
@pytest.mark.parametrize(("dim", "pairs"), [(64, 32), (64, 8), (37, 5), (256, 128)])
def test_packed_rows_are_rotated_from_their_lengths(typed, dim, pairs, interleaved):
    tokens, lengths = [1, 0, 150, 3], [77, 5, 9, 0]
    table = torch.arange(40).flip(0).view(4, 10).tolist()
    q, k, v = typed.qkv(154, 154, batch=None, heads=6, kv_heads=2, dim=dim, value_dim=64)
    tables = angle_tables(typed, 159, pairs, typed.dtype if pairs == 8 else torch.float32)
    (k_pages, v_pages), q_before = nan_pools(typed, 40, 16, 2, dim), q.clone()
    q_after = tilewise.append_kv(
        k,
        v,
        k_pages,
        v_pages,
        key_lengths=typed.integers(lengths),
        block_table=typed.integers(table),
        offsets=typed.offsets(tokens),
        rotary_interleaved=interleaved,
        q=q,
        **tables,
    )
    slots = slots_of(table, lengths, tokens, 16)
    angles = [x[[77, *range(9, 159), 0, 1, 2]] for x in tables.values()]
    assert_rounded_once(k_pages, expected_pool(k_pages, rotated(k, *angles, interleaved), slots))
    assert_rounded_once(q_after, rotated(q, *angles, interleaved))
    assert_holds(v_pages, v, slots)
    assert torch.equal(q, q_before)


@pytest.mark.parametrize("layout", ["contiguous", "spaced", "odd_start"])
@pytest.mark.parametrize("float8", [False, True], ids=["plain", "float8"])
def test_slots_with_positions_and_scales(make, float8, layout):
    slots, positions = (
        [[9, -1, 0], [31, 4, 5]],
        make.integers([[3, 0, 49], [7, 7, 20]], torch.int64),
    )
    q, k, v = make.qkv(3, 3, batch=2, heads=4, kv_heads=2)
    pools = nan_pools(make, 4, 8, 2, dtype=FLOAT8 if float8 else None)
    k_pages, v_pages = pools_laid_out(*pools, layout)
    k_scale, v_scale = torch.tensor([[0.003, 0.7], [11.0, 0.02]], device=make.device)
    scales = {"k_scale": k_scale, "v_scale": v_scale} if float8 else {}
    tables = angle_tables(make, 50, 16)
    q_after = tilewise.append_kv(
        k,
        v,
        k_pages,
        v_pages,
        slots=make.integers(slots),
        positions=positions,
        q=laid_out(q, layout),
        **tables,
        **scales,
    )
    angles = [x[positions] for x in tables.values()]
    assert_rounded_once(q_after, rotated(q, *angles, False))
    for pool, rows, scale in (
        (k_pages, rotated(k, *angles, False), k_scale),
        (v_pages, v, v_scale),
    ):
        stored = rows.double() / scale[:, None] if float8 else rows
        assert_rounded_once(pool, expected_pool(pool, stored, slots[0] + slots[1]))


@pytest.mark.parametrize(
    "typed", [x for x in TYPES if x != ("cpu", torch.float64)], indirect=True, ids=name_of
)
def test_float8_rounds_to_even_saturates_and_keeps_nan(typed):
    patterns = torch.arange(-(2**15), 2**15, device=typed.device).to(torch.int16)
    if typed.dtype == torch.float32:  # every tie, and its two neighbours
        ties = bits(patterns.view(torch.bfloat16).float())
        rows = torch.cat([ties - 1, ties, ties + 1]).view(torch.float32).view(-1, 1, 64)
    else:
        rows = patterns.view(typed.dtype).view(-1, 1, 64)
    expected = rows.float().cpu().clamp(-448, 448).to(FLOAT8).float()
    usable = [name for name, obstacle in paths.INSTRUCTION_SETS.items() if obstacle is None]
    for instruction_set in usable if rows.is_cpu else [""]:
        pools = [typed.full(1, len(rows), 1, 64, value=3).to(FLOAT8) for _ in range(2)]
        with paths.Path(rows.device.type, instruction_set=instruction_set).forced():
            tilewise.append_kv(rows[None], rows[None], *pools, key_lengths=typed.integers([0]))
        for pool in pools:
            stored = pool[0].float().cpu()
            torch.testing.assert_close(stored, expected, rtol=0, atol=0, equal_nan=True)


def test_autograd_notices_that_a_saved_pool_was_overwritten():
    make = Maker("cpu", torch.float32)
    k_pages, v_pages = nan_pools(make, 1, 4, 1)
    product = (make.normal(64).requires_grad_() * v_pages).sum()
    tilewise.append_kv(*make.qkv(0, 1)[1:], k_pages, v_pages, key_lengths=make.integers([0]))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()
