"""What attention must return for any input, on every path."""

import math

import pytest
import torch

import oracle
import tilewise
from inputs import LAYOUTS, Maker, assert_rows, check_attention, laid_out


@pytest.mark.parametrize("causal", [False, True])
def test_accuracy_over_several_tiles(each, causal):
    check_attention(*each.qkv(301, 523, batch=2, heads=4, kv_heads=2), causal=causal)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("scale", [1e4, 1e9, 1e20, 3e35])
def test_any_finite_scores(each, scale, sign):
    """One key leads by so much that it takes all the weight; then a second ties with it."""
    q, k, v = each.probe(3, 300)
    q[..., 0], k[..., 0] = 1, 3 * sign
    k[0, 200, 0, 0] += 1
    out, lse = tilewise.attention(q, k, v, scale=scale, return_lse=True)
    assert_rows(out, [201] * 3)
    assert lse.flatten().tolist() == pytest.approx([(3 * sign + 1) * scale] * 3)

    k[0, 6, 0, 0] += 1
    assert_rows(tilewise.attention(q, k, v, scale=scale), [104] * 3)


def test_scores_that_rise_from_tile_to_tile(each):
    q, k, v = each.qkv(40, 700)
    q[..., 0] = 8
    k[0, :, 0, 0] = torch.linspace(-60, 60, 700, device=each.device)
    check_attention(q, k, v)
    check_attention(q, k.flip(1), v)


@pytest.mark.parametrize("scale", [0.0, -0.3])
def test_zero_and_negative_scales(each, scale):
    check_attention(*each.qkv(70, 150), scale=scale, causal=True)


def test_windows_are_inclusive(each):
    q, k, v = each.probe(4, 6)
    assert_rows(tilewise.attention(q, k, v, window=(0, 0)), [3, 4, 5, 6])
    assert_rows(tilewise.attention(q, k, v, window=(1, 2)), [3.5, 4.5, 5, 5.5])
    assert_rows(tilewise.attention(q, k, v, window=(1, 2), causal=True), [2.5, 3.5, 4.5, 5.5])
    assert_rows(tilewise.attention(q, k, v, window=(None, 1)), [2.5, 3, 3.5, 3.5])
    assert_rows(tilewise.attention(q, k, v, window=(0, None)), [4.5, 5, 5.5, 6])


@pytest.mark.parametrize("size", [2**31 - 1, 2**32, 2**63 - 1, 10**30])
def test_huge_windows_hide_nothing(make, size):
    assert_rows(tilewise.attention(*make.probe(9, 4), window=(size, size)), [2.5] * 9)


def test_nan_in_a_visible_key_or_bias_reaches_its_rows(each):
    q, k, v = each.qkv(300, 300)
    k[0, 170, 0, 3] = math.nan
    out = tilewise.attention(q, k, v, causal=True)
    assert out[0, 170:].isnan().all()
    assert out[0, :170].isfinite().all()

    bias = each.full(300, 300, value=0)
    bias[31, 299] = math.nan
    out = tilewise.attention(q, v, v, bias=bias)
    assert out[0].isnan().all(dim=-1).nonzero()[:, 0].tolist() == [31]


def test_nan_in_a_visible_value_reaches_its_column(each):
    q, k, v = each.qkv(5, 300)
    v[0, 170, 0, 3] = math.nan
    out = tilewise.attention(q, k, v)
    assert (out.isnan() == (torch.arange(64, device=each.device) == 3)).all()


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_memory_past_a_key_length_changes_nothing(each, poison):
    lengths = [0, 1, 19, 128, 257]
    q, k, v = each.qkv(37, 300, batch=5, heads=2)
    bias = each.normal(5, 1, 37, 300)
    key_lengths = each.integers(lengths)
    clean = [check_attention(q, k, v, key_lengths=key_lengths, bias=b)[0] for b in (None, bias)]
    for index, length in enumerate(lengths):
        k[index, length:] = v[index, length:] = bias[index, ..., length:] = poison
    assert torch.equal(tilewise.attention(q, k, v, key_lengths=key_lengths), clean[0])
    assert torch.equal(tilewise.attention(q, k, v, key_lengths=key_lengths, bias=bias), clean[1])


def test_a_packed_sequence_ignores_its_neighbours(each):
    q, k, v = each.qkv(200, 200, batch=None, heads=2)
    offsets = each.offsets([45, 70, 85])
    for tensor in (q, k, v):
        tensor[:45] = tensor[115:] = math.nan
    out = tilewise.attention(q, k, v, q_offsets=offsets, k_offsets=offsets, causal=True)
    own = (tensor[None, 45:115] for tensor in (q, k, v))
    oracle.Expectation(*own, causal=True).check(out[None, 45:115])


@pytest.mark.parametrize(
    ("batch", "queries", "keys", "heads"), [(0, 3, 3, 2), (2, 0, 3, 2), (2, 3, 0, 2), (2, 3, 3, 0)]
)
def test_empty_dimensions(each, batch, queries, keys, heads):
    q, k, v = each.qkv(queries, keys, batch=batch, heads=heads)
    out, lse = tilewise.attention(q, k, v, causal=True, return_lse=True)
    assert (out.shape, lse.shape) == (q.shape, (batch, heads, queries))
    assert not out.any()
    assert (lse == -math.inf).all()


@pytest.mark.parametrize("lengths", [[], [0], [0, 0]])
def test_packed_with_no_rows(make, lengths):
    offsets = make.offsets(lengths)
    q, k, v = make.qkv(0, 0, batch=None, heads=2)
    out, lse = tilewise.attention(q, k, v, q_offsets=offsets, k_offsets=offsets, return_lse=True)
    assert (out.shape, lse.shape) == ((0, 2, 64), (2, 0))


def test_a_sink_alone_is_the_lse(each):
    sinks = each.integers([-3, 5]).to(each.dtype)
    out, lse = tilewise.attention(*each.qkv(3, 0, heads=2), sinks=sinks, return_lse=True)
    assert not out.any()
    assert lse.flatten().tolist() == pytest.approx([-3] * 3 + [5] * 3)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides_and_alignment(path, layout):
    q, k, v = Maker(path.device, torch.bfloat16).qkv(70, 150, batch=2, heads=4, kv_heads=2)
    check_attention(*(laid_out(tensor, layout) for tensor in (q, k, v)), causal=True)


def test_broadcast_inputs(each):
    q, k, v = each.qkv(70, 150)
    check_attention(q.expand(3, 70, 2, 64), k.expand(3, 150, 2, 64), v.expand(3, 150, 2, 64))
    check_attention(q[:, :1].expand_as(q), k[..., :1].expand_as(k), v)


def test_strided_offsets_and_lengths(make):
    def spaced(values):
        return values.repeat_interleave(3)[::3]

    check_attention(
        *make.qkv(30, 50, batch=None),
        q_offsets=spaced(make.offsets([10, 20], torch.int64)),
        k_offsets=spaced(make.offsets([35, 15])),
        key_lengths=spaced(make.integers([33, 7], torch.int64)),
        causal=True,
    )


def test_inputs_are_left_alone_and_runs_give_equal_bits(each):
    tensors = each.qkv(300, 700, heads=4, kv_heads=2)
    copies = [tensor.clone() for tensor in tensors]
    first, second = (tilewise.attention(*tensors, causal=True) for _ in range(2))
    assert torch.equal(first, second)
    assert all(map(torch.equal, tensors, copies))
