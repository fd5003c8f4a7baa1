"""Latent attention: a value is the first columns of its key, and only keys are stored."""

from dataclasses import replace

import pytest
import torch

import oracle
import paths
import tilewise
from inputs import Maker
from paged_inputs import FLOAT8, Sequences, bits, every_feature

DIM, VALUE_DIM = 576, 512
BOTH_TYPES = pytest.mark.parametrize("float8", [False, True], ids=["plain", "float8"])


def latent(make, q_lengths, k_lengths, *, dim=DIM, value_dim=VALUE_DIM, layout=None, **shape):
    """Returns the sequences and a call over them."""
    sequences = Sequences.random(make, q_lengths, k_lengths, dim=dim, **{"kv_heads": 1} | shape)
    inputs = sequences.paged(**layout or {})
    return (
        replace(sequences, v=sequences.k[..., :value_dim], v_scale=sequences.k_scale),
        inputs._replace(v_pages=inputs.k_pages[..., :value_dim], v_scale=inputs.k_scale),
    )


@BOTH_TYPES
@pytest.mark.parametrize("heads", [pytest.param(16, marks=pytest.mark.sanitizer), 128])
def test_decode(make, heads, float8):
    layout = {"page_size": 64, "packed": False}
    sequences, inputs = latent(
        make, [1] * 4, [300, 0, 1, 65], heads=heads, float8=float8, layout=layout
    )
    sequences.check(inputs, scale=192**-0.5)


def test_one_long_sequence_among_short_ones(make):
    sequences, inputs = latent(make, [1] * 3, [7, 2500, 90], heads=16, layout={"packed": False})
    sequences.check(inputs)


@pytest.mark.sanitizer
def test_decodes_and_chunks_share_a_call(make):
    sequences, inputs = latent(make, [1, 40, 2], [200, 90, 33], heads=16, layout={"page_size": 3})
    sequences.check(inputs, causal=True)


def test_options(make):
    sequences, inputs = latent(make, [2] * 3, [200, 90, 2], heads=16, layout={"packed": False})
    sequences.check(inputs, window=(70, 0), **every_feature(make, 16))


def test_narrower_heads_and_several_kv_heads(make):
    shape = {"dim": 96, "value_dim": 64, "kv_heads": 2, "heads": 16}
    sequences, inputs = latent(make, [1] * 4, [200, 90, 2, 17], layout={"packed": False}, **shape)
    sequences.check(inputs)


@BOTH_TYPES
def test_append_takes_keys_alone(make, float8):
    k, slots = make.normal(4, 1, DIM), make.integers([5, -1, 0, 11])
    scale = make.full(1, value=0.25).float() if float8 else None
    pool = make.normal(3, 4, 1, DIM, dtype=FLOAT8 if float8 else None)
    expected = pool.float().flatten(0, 1).clone()
    expected[[5, 0, 11]] = k[[0, 2, 3]].float() * (4 if float8 else 1)
    tilewise.append_kv(k, None, pool, slots=slots, k_scale=scale)
    assert torch.equal(bits(pool).flatten(0, 1), bits(expected.to(pool.dtype)))


def test_appending_and_attending_compile():
    def decode(q, k, pool, lengths):
        tilewise.append_kv(k, None, pool, key_lengths=lengths)
        return tilewise.paged_attention(q, pool, pool[..., :16], None, lengths + 1)

    make = Maker("cpu", torch.float32)
    q, keys, _ = make.qkv(1, 10, heads=64, kv_heads=1, dim=24)
    pool = keys.clone().index_fill(1, torch.tensor([9]), torch.nan)
    compiled = torch.compile(decode, fullgraph=True, backend="aot_eager")
    out = compiled(q, keys[:, 9:], pool, make.integers([9]))
    assert torch.equal(pool, keys)
    oracle.Expectation(q, keys, keys[..., :16]).check(out)


def new_cache(make, **options):
    defaults = {"value_dim": VALUE_DIM, "pages": 40, "dtype": make.dtype, "device": make.device}
    return tilewise.PagedKVCache(2, 1, DIM, latent=True, **defaults | options)


@BOTH_TYPES
@pytest.mark.sanitizer
def test_forks_of_a_cache_share_and_copy_pages(make, float8):
    """The prefix is long enough to be read once for both, and ends inside a page."""
    scales = torch.tensor([[0.5], [0.125]])
    cache = new_cache(make, dtype=FLOAT8, k_scale=scales) if float8 else new_cache(make)
    # FP8 holds these exactly, at either scale.
    keys = ((make.normal(2, 302, 1, DIM) * 2).round().clamp(-8, 8) / 2).to(make.dtype)
    first = cache.add()
    step = cache.append([first], counts=[300])
    for layer in range(2):
        step.write(layer, keys[layer, :300])
    step = cache.append([first, cache.fork(first)], counts=[1, 1])
    for layer in range(2):
        q = make.normal(2, 16, DIM)
        out = step.attention(layer, q, keys[layer, 300:])
        k = torch.stack([keys[layer, [*range(300), last]] for last in (300, 301)])
        oracle.Expectation(q[:, None], k, k[..., :VALUE_DIM]).check(out[:, None])
    stats = cache.stats()
    assert (stats.used_pages, stats.shared_pages, stats.wasted_slots) == (20, 18, 6)


@pytest.mark.parametrize("dtype", [torch.bfloat16, FLOAT8], ids=paths.name_of)
def test_a_cache_stores_only_keys(dtype):
    page_bytes = 2 * 16 * DIM * dtype.itemsize
    cache = new_cache(Maker("cpu", dtype), pages=None, bytes=7 * page_bytes)
    assert cache.stats().pages == 7
    assert cache.v_pages.shape == (2, 7, 16, 1, VALUE_DIM)
    assert cache.v_pages.data_ptr() == cache.k_pages.data_ptr()
    assert cache.v_pages.stride() == cache.k_pages.stride()


def test_wrong_caches_are_refused():
    make = Maker("cpu", torch.float32)
    with pytest.raises(ValueError, match="value_dim is 576; expected 1 to 512"):
        new_cache(make, value_dim=None)
    with pytest.raises(ValueError, match=r"value_dim is 65.*at most head_dim, 64"):
        tilewise.PagedKVCache(1, 1, 64, value_dim=65, latent=True, pages=1)
    with pytest.raises(ValueError, match="v_scale was given for a latent cache"):
        new_cache(make, dtype=FLOAT8, v_scale=torch.ones(2, 1))


def test_wrong_rows_are_refused_and_not_written():
    make = Maker("cpu", torch.float32)
    cache, k, angles = new_cache(make), make.normal(1, 1, DIM), make.normal(4, 32)
    pool, slots, v = cache.k_pages.zero_()[0], make.integers([0]), k[..., :VALUE_DIM]
    step = cache.append([cache.add()], counts=[1])
    for call, message in [
        (lambda: step.attention(0, k, k, v), "v was given to a latent cache"),
        (lambda: step.write(0, k, v), "v was given to a latent cache"),
        (lambda: step.attention(0, k, k, rotary_cos=angles, rotary_sin=angles), "cannot rotate"),
        (lambda: tilewise.append_kv(k, v, pool, slots=slots), "v was given alone"),
        (lambda: tilewise.append_kv(k, None, pool, pool, slots=slots), "v_pages was given alone"),
        (lambda: tilewise.append_kv(k, None, pool, slots=slots, v_scale=k[0, 0, :1]), "v_scale"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert not cache.k_pages.any()

    usual = tilewise.PagedKVCache(1, 1, VALUE_DIM, pages=1)
    with pytest.raises(ValueError, match="only a latent cache takes no v"):
        usual.append([usual.add()], counts=[1]).write(0, v)


def test_values_in_scaled_keys_need_the_scale_too(make):
    pool = make.normal(2, 16, 1, 64).to(FLOAT8)
    arguments = make.normal(1, 1, 4, 64), pool, pool[..., :32], make.integers([[1]])
    with pytest.raises(ValueError, match="pass it as v_scale too"):
        tilewise.paged_attention(*arguments, make.integers([9]), k_scale=make.normal(1).float())
