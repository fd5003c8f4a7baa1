"""flash-attn 2's functions over a cache."""

import inspect
import math
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import oracle
from inputs import Maker
from paged_inputs import Sequences, rotated
from tilewise.flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache

CAPACITY = 120


def test_the_signature_is_that_of_flash_attn_2():
    parameters = inspect.signature(flash_attn_with_kvcache).parameters.values()
    optional = "k v rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad block_table"
    assert [(parameter.name, parameter.default) for parameter in parameters] == [
        *((name, inspect.Parameter.empty) for name in ("q", "k_cache", "v_cache")),
        *((name, None) for name in optional.split()),
        ("softmax_scale", None),
        ("causal", False),
        ("window_size", (-1, -1)),
        ("softcap", 0.0),
        ("rotary_interleaved", True),
        ("alibi_slopes", None),
        ("num_splits", 0),
        ("return_softmax_lse", False),
    ]


@dataclass
class Cache:
    """Three sequences. `rows` says which rows of `k` and `v` make up each one's CAPACITY slots."""

    k: torch.Tensor
    v: torch.Tensor
    rows: torch.Tensor
    arguments: dict

    @classmethod
    def random(cls, make, kind):
        if kind == "plain":
            rows, size, arguments = make.integers([[0], [1], [2]]), CAPACITY, {}
        elif kind == "indexed":
            rows, size = make.integers([[4], [0], [2]]), CAPACITY
            arguments = {"cache_batch_idx": rows[:, 0]}
        else:
            size = {"pages_of_5": 5, "pages_of_40": 40}[kind]
            rows = make.integers(reversed(range(3 * CAPACITY // size))).view(3, -1)
            arguments = {"block_table": rows}
        return cls(*make.normal(2, rows.numel() + 2, size, 2, 64), rows.long(), arguments)

    def dense(self):
        return [x[self.rows].flatten(1, 2) for x in (self.k, self.v)]

    def attend(self, q, *arguments, **options):
        return flash_attn_with_kvcache(
            q, self.k, self.v, *arguments, return_softmax_lse=True, **self.arguments, **options
        )


KINDS = pytest.mark.parametrize("kind", ["plain", "indexed", "pages_of_5", "pages_of_40"])


def quarter_turns(make, pairs):
    """Rotations that no type rounds, so that a cache can be compared bit for bit."""
    turns = (make.normal(CAPACITY, pairs, dtype=torch.float32) * 9).round() * math.pi / 2
    return turns.cos().round().to(make.dtype), turns.sin().round().to(make.dtype)


def check_from_starts(result, q, k, v, starts, ends, **options):
    """Padding moves to the far end, where the oracle takes it."""
    k, v = (
        torch.stack([row.roll(-n, 0) for row, n in zip(x, starts, strict=True)]) for x in (k, v)
    )
    lengths = torch.tensor(ends, device=q.device) - torch.tensor(starts, device=q.device)
    oracle.Expectation(q, k, v, key_lengths=lengths, **options).check(*result)


@KINDS
@pytest.mark.parametrize(
    "lengths", [None, 77, np.int64(5), [120, 0, 33]], ids=["full", "integer", "numpy", "tensor"]
)
def test_lengths_of_every_kind(make, kind, lengths):
    cache, q = Cache.random(make, kind), make.normal(3, 1, 8, 64)
    ends = lengths if isinstance(lengths, list) else [lengths or CAPACITY] * 3
    given = make.integers(lengths) if isinstance(lengths, list) else lengths
    result = cache.attend(q, cache_seqlens=given)
    check_from_starts(result, q, *cache.dense(), [0, 0, 0], ends)
    hinted = flash_attn_with_kvcache(
        q, cache.k, cache.v, cache_seqlens=given, num_splits=5, **cache.arguments
    )
    assert torch.equal(hinted, result[0])


@KINDS
@pytest.mark.parametrize(
    ("theirs", "ours", "queries", "interleaved"),
    [
        ({"causal": True}, {"causal": True}, 4, None),
        ({"causal": True, "softmax_scale": 0.2}, {"causal": True, "scale": 0.2}, 4, True),
        ({"window_size": (-1, 1)}, {"window": (None, 1)}, 4, False),
        ({"window_size": (9, -1)}, {"window": (9, None)}, 2, True),
        ({}, {}, 6, False),
    ],
    ids=["append", "causal", "right_window", "left_window", "queries_stay"],
)
def test_append_with_padding_and_rotation(make, kind, theirs, ours, queries, interleaved):
    cache, starts, lengths = Cache.random(make, kind), [0, 30, 7], [116, 30, 58]
    q, k, v = make.qkv(queries, 4, batch=3, heads=8, kv_heads=2)
    tables = () if interleaved is None else quarter_turns(make, 24)
    cache_seqlens, (k_after, v_after) = make.integers(lengths), cache.dense()
    result = cache.attend(
        q,
        k,
        v,
        *tables,
        cache_seqlens=cache_seqlens,
        cache_leftpad=make.integers(starts),
        rotary_interleaved=interleaved,
        **theirs,
    )

    def turned(rows, step):
        positions = cache_seqlens[:, None] + step * make.integers(range(rows.shape[1]))
        return rotated(rows, *(x[positions] for x in tables), interleaved).to(rows.dtype)

    if tables:
        q, k = turned(q, 1 if theirs else 0), turned(k, 1)
    for index, used in enumerate(lengths):
        k_after[index, used : used + 4], v_after[index, used : used + 4] = k[index], v[index]
    torch.testing.assert_close(cache.dense(), [k_after, v_after], rtol=0, atol=0)
    assert cache_seqlens.tolist() == lengths
    check_from_starts(result, q, k_after, v_after, starts, [n + 4 for n in lengths], **ours)


def test_softcap_and_slopes(make):
    cache, q = Cache.random(make, "pages_of_5"), make.normal(3, 2, 8, 64)
    options = {"softcap": 2.0, "alibi_slopes": make.normal(3, 8, dtype=torch.float32).abs() / 8}
    oracle.Expectation(q, *cache.dense(), **options).check(*cache.attend(q, **options))


def test_a_decode_runs_no_other_operator(make):
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            names.append(operator.name())
            return operator(*args, **(kwargs or {}))

    names, cache = [], Cache.random(make, "pages_of_40")
    q, lengths = make.normal(3, 1, 8, 64), make.integers([1, 2, 3])
    with Recorder():
        cache.attend(q, cache_seqlens=lengths)
    assert names == ["tilewise::paged_attention"]


def test_varlen_through_a_block_table(make):
    sequences = Sequences.random(make, [25, 1, 14], [25, 90, 50])
    inputs = sequences.paged(page_size=7)
    offsets = inputs.q_offsets, make.offsets(sequences.k_lengths)
    options = {"causal": True, "softcap": 2.0, "alibi_slopes": make.normal(4).float().abs() / 8}
    out, lse, _ = flash_attn_varlen_func(
        *inputs[:3],
        *offsets,
        25,
        90,
        softmax_scale=0.2,
        window_size=(30, -1),
        return_attn_probs=True,
        block_table=inputs.block_table,
        **options,
    )
    sequences.expectation(scale=0.2, window=(30, None), **options).check(out, lse)


zeros = torch.zeros


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"v": None}, ValueError, "v is None"),
        ({"k": None, "v": None, "rotary_cos": zeros(9, 4)}, ValueError, "k is None.*rotating"),
        ({"k": zeros(3, 2, 64)}, ValueError, r"k must be .*\(batch, new tokens"),
        ({"cache_seqlens": None}, ValueError, "cache_seqlens is None"),
        ({"cache_seqlens": [1, 2, 3]}, TypeError, "cache_seqlens is a list"),
        ({"cache_seqlens": 119}, ValueError, r"cache_seqlens\[0\] plus k's tokens is 121; .* 120"),
        ({"cache_seqlens": -1}, ValueError, r"cache_seqlens\[0\] is -1"),
        ({"k_cache": zeros(9, 40, 2, 32)}, ValueError, "k_cache has head dimension 32"),
        ({"v_cache": zeros(1, 40, 2, 64)}, ValueError, "v_cache has shape .*k_cache's pages"),
        ({"cache_leftpad": torch.tensor([0, 60, 0])}, ValueError, r"cache_leftpad\[1\] is 60"),
        ({"softmax_scale": "1"}, TypeError, "^softmax_scale is a str"),
        (
            {"cache_batch_idx": torch.tensor([0, 99, 1]), "block_table": None, "cache_seqlens": 5},
            ValueError,
            r"cache_batch_idx\[1\] is 99; expected a cache entry",
        ),
        ({"cache_batch_idx": zeros(3).int()}, ValueError, "cache_batch_idx was given with block"),
        ({"cache_batch_idx": [0, 1, 2], "block_table": None}, TypeError, "cache_batch_idx must"),
        ({"block_table": torch.tensor([[-1, 1, 2]] * 3)}, ValueError, r"block_table\[0, 0\] is -1"),
        ({"alibi_slopes": zeros(3)}, ValueError, "alibi_slopes has shape"),
        ({"window_size": 3}, TypeError, "window_size is 3"),
        ({"q": zeros(3, 2, 3, 64)}, ValueError, "q has 3 heads"),
        ({"q": zeros(3, 2, 8, 64).requires_grad_()}, NotImplementedError, "q requires a gradient"),
        ({"rotary_cos": zeros(51, 4), "rotary_sin": zeros(51, 4)}, ValueError, "the position 51"),
    ],
)
def test_an_error_leaves_the_cache_alone(changes, error, message):
    make = Maker("cpu", torch.float32)
    cache = Cache.random(make, "pages_of_40")
    call = dict(zip("qkv", make.qkv(2, 2, batch=3, heads=8, kv_heads=2), strict=True))
    call |= {"k_cache": cache.k, "v_cache": cache.v, "cache_seqlens": 50, **cache.arguments}
    before = [cache.k.clone(), cache.v.clone()]
    with pytest.raises(error, match=message):
        flash_attn_with_kvcache(**call | changes)
    torch.testing.assert_close([cache.k, cache.v], before, rtol=0, atol=0)
