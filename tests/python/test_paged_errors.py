"""A bad argument to a call over pages is named, and nothing is written."""

import math

import numpy as np
import pytest
import torch

import tilewise
from paged_inputs import FLOAT8

zeros, tensor = torch.zeros, torch.tensor


def pool(dtype=torch.float32):
    return {"k_pages": zeros(5, 4, 2, 64).to(dtype), "v_pages": zeros(5, 4, 2, 64).to(dtype)}


def attention_call():
    where = {"block_table": tensor([[3, 1, -1], [0, 4, 2]]), "key_lengths": tensor([8, 9])}
    return {"q": zeros(2, 3, 4, 64), **pool(), **where, "out": torch.ones(2, 3, 4, 64)}


def append_call():
    where = {"block_table": tensor([[3, 1, -1], [0, 4, 2]]), "key_lengths": tensor([5, 9])}
    return {"k": torch.ones(2, 3, 2, 64), "v": torch.ones(2, 3, 2, 64), **pool(), **where}


def assert_refused(function, call, error, message):
    outputs = [x for x in map(call.get, ("out", "k_pages", "v_pages")) if torch.is_tensor(x)]
    before = [x.detach().float().clone() for x in outputs]
    with pytest.raises(error, match=message):
        function(**call)
    torch.testing.assert_close([x.detach().float() for x in outputs], before, rtol=0, atol=0)


ROTARY = {"rotary_cos": zeros(12, 4), "rotary_sin": zeros(12, 4)}
SLOTS = {"slots": tensor([[0, 1, 2], [3, 4, 19]]), "key_lengths": None, "block_table": None}
TREE = {"tree_mask": zeros(2, 3, 3).bool()}
PACKED_Q = {"q": zeros(6, 4, 64), "out": torch.ones(6, 4, 64)}
PACKED_KV = {"k": torch.ones(6, 2, 64), "v": torch.ones(6, 2, 64)}

EITHER = [
    ({"k_pages": zeros(20, 2, 64)}, ValueError, r"k_pages has shape \(20, 2, 64\).*4 dimensions"),
    ({"k_pages": zeros(5, 4, 2, 32)}, ValueError, "k_pages has head dimension 32; expected 64"),
    ({"v_pages": zeros(5, 3, 2, 64)}, ValueError, r"v_pages has shape \(5, 3, 2, 64\)"),
    ({"v_pages": zeros(5, 4, 2, 513)}, ValueError, "v_pages has head dimension 513"),
    (pool(torch.float16), TypeError, "k_pages has dtype float16; expected float32 or float8_e4m3"),
    (pool(torch.float8_e5m2), TypeError, "k_pages has dtype torch.float8_e5m2"),
    ({"k_pages": pool(FLOAT8)["k_pages"]}, TypeError, "v_pages has dtype float32; expected float8"),
    ({"k_scale": zeros(2)}, ValueError, "k_scale was given with pages of float32"),
    (pool(FLOAT8) | {"v_scale": zeros(3)}, ValueError, r"v_scale has shape \(3\).*\(2\)"),
    (pool(FLOAT8) | {"k_scale": 0.5}, TypeError, "k_scale is a float"),
    ({"block_table": zeros(2, 3)}, TypeError, "block_table has dtype float32"),
    ({"block_table": zeros(3, 3).int()}, ValueError, r"block_table has shape \(3, 3\).*\(2, 3\)"),
    ({"block_table": zeros(2).int()}, ValueError, r"block_table has shape \(2\)"),
    ({"key_lengths": tensor([1])}, ValueError, r"key_lengths has shape \(1\)"),
    (
        {"block_table": None, "k_pages": zeros(1, 20, 2, 64), "v_pages": zeros(1, 20, 2, 64)},
        ValueError,
        "k_pages has 1 pages for 2 sequences",
    ),
    ({"v_pages": zeros(5, 4, 2, 64).requires_grad_()}, NotImplementedError, "v_pages requires a"),
]


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        *EITHER,
        ({"q": zeros(6, 4, 64)}, ValueError, "q has shape.*3 dimensions with q_offsets"),
        ({"q_offsets": tensor([0, 3, 6])}, ValueError, "q has shape.*as q_offsets was given"),
        ({"q": zeros(2, 3, 3, 64)}, ValueError, "q has 3 heads and k_pages has 2"),
        ({"q": zeros(2, 3, 4, 64).to(FLOAT8)}, TypeError, "k_pages has dtype float32.*of q"),
        (pool(FLOAT8) | {"q": zeros(2, 3, 4, 64).double()}, TypeError, "k_pages has dtype float8"),
        ({"out": zeros(2, 3, 4, 8)}, ValueError, r"out has shape \(2, 3, 4, 8\)"),
        ({"out": zeros(64).expand(2, 3, 4, 64)}, ValueError, "out has strides"),
        ({"out": zeros(2, 3, 4, 64).requires_grad_()}, NotImplementedError, "out requires a"),
        ({"tree_mask": zeros(2, 2, 3).bool()}, ValueError, r"tree_mask has shape \(2, 2, 3\)"),
        ({"tree_mask": zeros(2, 3, 3)}, TypeError, "tree_mask has dtype float32"),
        (TREE | {"window": (4, None)}, ValueError, "tree_mask was given with a window"),
        (TREE | {"alibi_slopes": zeros(4)}, ValueError, "tree_mask was given with alibi_slopes"),
        ({"sinks": zeros(2)}, ValueError, r"sinks has shape \(2\)"),
        ({"softcap": math.nan}, ValueError, "softcap is nan"),
        ({"causal": zeros(3, 3)}, TypeError, "causal is a tensor"),
    ],
)
def test_attention_arguments(changes, error, message):
    assert_refused(tilewise.paged_attention, attention_call() | changes, error, message)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        *EITHER,
        ({"k": zeros(2, 64)}, ValueError, r"k has shape \(2, 64\)"),
        ({"k": zeros(2, 3, 1, 64)}, ValueError, r"k has shape \(2, 3, 1, 64\).*\(2, 3, 2, 64\)"),
        ({"v": zeros(2, 2, 2, 64)}, ValueError, r"v has shape \(2, 2, 2, 64\)"),
        (pool(FLOAT8) | {"k": zeros(2, 3, 2, 64).to(FLOAT8)}, TypeError, "k has dtype float8"),
        ({"k_pages": zeros(64).expand(5, 4, 2, 64)}, ValueError, "k_pages has strides"),
        ({"key_lengths": None}, ValueError, "neither slots nor key_lengths"),
        ({"slots": SLOTS["slots"]}, ValueError, "both slots and key_lengths"),
        (
            SLOTS | {"block_table": zeros(2, 3).int()},
            ValueError,
            "block_table was given with slots",
        ),
        (SLOTS | {"slots": zeros(6).int()}, ValueError, r"slots has shape \(6\).*\(2, 3\)"),
        ({"offsets": tensor([0, 3, 6])}, ValueError, "3 dimensions and offsets"),
        (PACKED_KV, ValueError, "3 dimensions and offsets"),
        ({"rotary_cos": zeros(12, 4)}, ValueError, "rotary_cos was given alone"),
        (ROTARY | {"rotary_sin": zeros(12, 3)}, ValueError, r"rotary_sin has shape \(12, 3\)"),
        (dict.fromkeys(ROTARY, zeros(12, 64)), ValueError, "rotary_cos has shape.*1 to 32 pairs"),
        (ROTARY | SLOTS, ValueError, "expected positions too"),
        ({"q": zeros(2, 3, 4, 64)}, ValueError, "q was given without rotary_cos"),
        ({"positions": zeros(2, 3).int()}, ValueError, "positions was given without rotary_cos"),
        (ROTARY | {"q": zeros(2, 3, 4, 32)}, ValueError, r"q has shape \(2, 3, 4, 32\)"),
    ],
)
def test_append_arguments(changes, error, message):
    assert_refused(tilewise.append_kv, append_call() | changes, error, message)


@pytest.fixture
def on_device(make, monkeypatch):
    """Moves a call to the device, on which a GPU is in checking mode."""
    monkeypatch.setenv("TILEWISE_CHECK", "1")

    def moved(x):
        if not torch.is_tensor(x):
            return x
        return x.to(make.device, make.dtype if x.is_floating_point() else x.dtype, copy=True)

    return lambda call: {name: moved(x) for name, x in call.items()}


def test_the_unspoiled_calls_pass(on_device):
    behind_a_window = {"block_table": tensor([[3, 1, -1], [99, 4, 2]]), "window": (2, 0)}
    without_queries = {"block_table": tensor([[-1] * 3, [0, 4, 2]]), "q_offsets": tensor([0, 0, 6])}
    for changes in ({}, behind_a_window, PACKED_Q | without_queries):
        assert not tilewise.paged_attention(**on_device(attention_call() | changes)).any()
    for changes in ({}, SLOTS, ROTARY, PACKED_KV | {"offsets": tensor([0, 3, 6])}):
        call = on_device(append_call() | changes)
        tilewise.append_kv(**call)
        assert call["v_pages"].count_nonzero() == 6 * 2 * 64


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"key_lengths": tensor([8, 13])}, r"key_lengths\[1\] is 13; expected 0 to 12"),
        ({"key_lengths": tensor([-1, 9])}, r"key_lengths\[0\] is -1"),
        (
            {"key_lengths": tensor([9, 9])},
            r"block_table\[0, 2\] is -1; expected a page from 0 to 4",
        ),
        ({"block_table": tensor([[3, 0], [1, 4], [1, 5]]).int().T}, r"block_table\[1, 2\] is 5"),
        ({"block_table": tensor([[3, 1, 0], [2**32, 4, 2]]), "window": (3, 0)}, "is 4294967296"),
        (PACKED_Q | {"q_offsets": tensor([0, 7, 6])}, "q_offsets decreases from 7 to 6"),
        (PACKED_Q | {"q_offsets": tensor([0, 2, 5])}, "q_offsets ends at 5; expected 6"),
    ],
)
def test_attention_indices(on_device, changes, message):
    call = on_device(attention_call() | changes)
    assert_refused(tilewise.paged_attention, call, ValueError, message)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"key_lengths": tensor([5, 10])}, r"key_lengths\[1\] is 10, which leaves no room for 3"),
        ({"key_lengths": tensor([5, -1])}, r"key_lengths\[1\] is -1"),
        ({"key_lengths": tensor([6, 9])}, r"block_table\[0, 2\] is -1"),
        (SLOTS | {"slots": tensor([[0, 1, 2], [3, 20, 4]])}, "row 1 of sequence 1 the slot 20"),
        (PACKED_KV | {"offsets": tensor([1, 3, 6])}, "offsets starts at 1"),
        (dict.fromkeys(ROTARY, zeros(11, 4)), "key_lengths gives k's row 2 .* position 11"),
        (ROTARY | {"q": zeros(2, 4, 4, 64)}, "key_lengths gives q's row 3 .* position 12"),
        (ROTARY | {"positions": tensor([[0, 0, 0], [0, -1, 0]])}, "positions gives .* position -1"),
    ],
)
def test_append_indices(on_device, changes, message):
    assert_refused(tilewise.append_kv, on_device(append_call() | changes), ValueError, message)


def test_float8_is_not_mixed_added_or_merged():
    x, lse = zeros(1, 2, 1, 8), zeros(1, 1, 2)
    with pytest.raises(TypeError, match="k has dtype float8_e4m3fn"):
        tilewise.attention(x, x.to(FLOAT8), x.to(FLOAT8))
    with pytest.raises(TypeError, match="bias has dtype float8_e4m3fn"):
        tilewise.attention(x, x, x, bias=zeros(2, 2).to(FLOAT8))
    with pytest.raises(TypeError, match="out has dtype float8_e4m3fn"):
        tilewise.merge((x.to(FLOAT8), lse))


def test_a_numpy_output_must_be_writable_in_place():
    call = {name: x.numpy() for name, x in append_call().items()}
    with pytest.raises(ValueError, match="k_pages is read-only, unaligned or byte-swapped"):
        tilewise.append_kv(**call | {"k_pages": call["k_pages"].astype(">f4")})
    call = {name: x.numpy() for name, x in attention_call().items()}
    with pytest.raises(ValueError, match="out is read-only"):
        tilewise.paged_attention(**call | {"out": np.broadcast_to(call["out"], (2, 3, 4, 64))})
