import math
from itertools import pairwise

import pytest
import torch

import oracle
import tilewise
from inputs import LAYOUTS, laid_out


def parts_over(cuts, q, k, v):
    return [
        tilewise.attention(q, k[:, start:end], v[:, start:end], return_lse=True)
        for start, end in pairwise(cuts)
    ]


@pytest.mark.parametrize(
    "cuts", [[0, 256], [0, 100, 256], [0, 0, 1, 255, 256], range(257)], ids=len
)
def test_parts_merge_into_the_whole(make, cuts):
    q, k, v = make.qkv(33, 256, batch=2, heads=3)
    oracle.Expectation(q, k, v).check(*tilewise.merge(*parts_over(cuts, q, k, v)))


def test_every_type_and_path(each):
    q, k, v = each.qkv(33, 256, batch=2, heads=3)
    oracle.Expectation(q, k, v).check(*tilewise.merge(*parts_over([0, 90, 256], q, k, v)))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_packed_parts_with_any_strides(make, layout):
    q, k, v = make.qkv(33, 100, heads=3)
    parts = parts_over([0, 40, 100], q, k, v)
    out, lse = tilewise.merge(*((laid_out(o, layout)[0], laid_out(s, layout)[0]) for o, s in parts))
    oracle.Expectation(q, k, v).check(out[None], lse[None])


def test_a_row_that_saw_nothing_adds_nothing_whatever_it_holds(make):
    out, lse = make.normal(2, 5, 3, 37), make.normal(2, 3, 5, dtype=torch.float32)
    nothing = torch.full_like(out, math.nan), torch.full_like(lse, -math.inf)
    torch.testing.assert_close(tilewise.merge(nothing, (out, lse)), (out, lse), rtol=0, atol=0)


@pytest.mark.parametrize("level", [3e38, -3e38])
def test_huge_lses(make, level):
    lse = torch.full((1, 1, 2), level, device=make.device)
    ones = make.full(1, 2, 1, 8, value=1)
    out, joint = tilewise.merge((ones, lse), (3 * ones, lse))
    assert (out == 2).all()
    assert torch.equal(joint, lse)


def test_no_rows(make):
    part = tilewise.attention(*make.qkv(0, 4), return_lse=True)
    assert [tensor.shape for tensor in tilewise.merge(part, part)] == [(1, 0, 1, 64), (1, 1, 0)]


def test_bad_parts_are_named(make):
    out, lse = tilewise.attention(*make.qkv(3, 4, heads=2), return_lse=True)
    with pytest.raises(ValueError, match="no parts"):
        tilewise.merge()
    with pytest.raises(ValueError, match="257 parts"):
        tilewise.merge(*[(out, lse)] * 257)
    with pytest.raises(TypeError, match=r"part 0 must be a pair \(out, lse\)"):
        tilewise.merge(out, lse)
    with pytest.raises(TypeError, match=r"merge\(\*parts\)"):
        tilewise.merge([(out, lse), (out, lse)])
    with pytest.raises(ValueError, match=r"part 0's lse is on device .*expected meta"):
        tilewise.merge((out.to("meta"), lse))
    with pytest.raises(TypeError, match="part 1's lse is a NoneType"):
        tilewise.merge((out, lse), (out, None))
    with pytest.raises(ValueError, match=r"part 1's lse has shape \(1, 3, 2\)"):
        tilewise.merge((out, lse), (out, lse.mT))
    with pytest.raises(TypeError, match="part 1's lse has dtype float64"):
        tilewise.merge((out, lse), (out, lse.double()))
