"""Attention through the steps of a PagedKVCache: options, fixed steps and graphs."""

import pytest
import torch

import oracle
import tilewise
from inputs import Maker
from mirrored_cache import DIM, HEADS, KV_HEADS, LAYERS, MirroredCache


def _new_cache(make, **options):
    options = {"pages": 8, "dtype": make.dtype, "device": make.device, **options}
    return tilewise.PagedKVCache(LAYERS, KV_HEADS, DIM, **options)


def _qkv(make, rows):
    return make.qkv(rows, rows, batch=None, heads=HEADS, kv_heads=KV_HEADS)


def _expect_causal(q, k, v, **options):
    return oracle.Expectation(q[None], k[None], v[None], causal=True, **options)


def test_a_step_mixes_chunks_single_tokens_and_nothing(make):
    mirror = MirroredCache(make, pages=32)
    sequences = [mirror.computed(range(start, start + 20)) for start in (0, 100, 200)]
    step = mirror.run([*sequences, mirror.add()], [[1], [], list(range(70)), [7, 8]])
    assert step.positions.tolist() == [20, *range(20, 90), 0, 1]


def test_a_step_of_no_sequences_has_no_rows(make):
    assert _new_cache(make).append([], []).attention(0, *_qkv(make, 0)).shape == (0, HEADS, DIM)


def test_options_reach_the_kernel_and_may_differ_between_calls(make):
    mirror = MirroredCache(make, pages=8)
    sequences, chunks = [mirror.computed(range(40))], [[1, 2, 3]]
    step = mirror.append(sequences, chunks)
    q, k, v = mirror.new_rows(1, sequences, chunks)
    step.write(1, k, v)
    per_head = make.normal(HEADS, dtype=torch.float32).abs()
    for options in [
        {},
        {"scale": 0.3},
        {"window": 5},
        {"softcap": 2.0, "alibi_slopes": per_head, "sinks": per_head},
    ]:
        out = step.attention(1, q, **options)
        mirror.expectation(1, sequences, chunks, q, **options).check(out)


def test_values_may_have_their_own_dimension(make):
    mirror = MirroredCache(make, pages=4, value_dim=128)
    mirror.run([mirror.fork(mirror.computed(range(5)))], [[9]])


def test_bytes_buy_whole_pages(make):
    page_bytes = LAYERS * 16 * KV_HEADS * 2 * DIM * make.dtype.itemsize
    assert _new_cache(make, pages=None, bytes=4 * page_bytes - 1).stats().pages == 3


def _rotated(x, angles):
    first, second = x.double().chunk(2, dim=-1)
    cos, sin = angles.cos()[:, None], angles.sin()[:, None]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


@pytest.mark.parametrize("own_positions", [False, True])
def test_rotary_uses_each_tokens_position(make, own_positions):
    cache, angles = _new_cache(make), make.normal(40, DIM // 2, dtype=torch.float32)
    sequence, (q, k, v) = cache.add(), _qkv(make, 20)
    positions = torch.arange(20, device=make.device) * (2 if own_positions else 1)
    given, outs = q.clone(), []
    for rows in slice(0, 19), slice(19, 20):
        step = cache.append([sequence], counts=[rows.stop - rows.start])
        options = {"rotary_cos": angles.cos(), "rotary_sin": angles.sin()}
        if own_positions:
            options["positions"] = positions[rows]
        outs.append(step.attention(0, q[rows], k[rows], v[rows], **options))
        step.commit()
    assert torch.equal(q, given)
    q, k = (_rotated(x, angles[positions].double()) for x in (q, k))
    _expect_causal(q, k, v).check(torch.cat(outs)[None])


def test_fp8_pages_use_their_layers_scales(make):
    k_scale, v_scale = torch.tensor([[[1.0, 1.0], [0.25, 0.5]], [[1.0, 1.0], [2.0, 0.125]]])
    cache = _new_cache(make, dtype=torch.float8_e4m3fn, k_scale=k_scale, v_scale=v_scale)
    q, k, v = _qkv(make, 16)
    out = cache.append([cache.add()], counts=[16]).attention(1, q, k, v)
    stored = []
    for given, pages, scales in (k, cache.k_pages, k_scale), (v, cache.v_pages, v_scale):
        scale = scales[1, :, None].to(given)
        assert torch.equal(pages[1, 0].float(), (given / scale).to(pages.dtype).float())
        stored.append(pages[1, 0].to(make.dtype) * scale)
    _expect_causal(q, *stored).check(out[None])


def test_drafts_under_a_tree_mask(make):
    cache = _new_cache(make)
    sequence, (q, k, v) = cache.add(), _qkv(make, 9)
    prompt = cache.append([sequence], counts=[6])
    prompt.write(0, k[:6], v[:6])
    prompt.commit()
    tree = make.integers([[1, 0, 0], [1, 1, 0], [1, 0, 1]], torch.bool)
    step = cache.append([sequence], counts=[3], step=cache.fixed_step(1, 16, tokens=3))
    out, lse = step.attention(0, q[6:], k[6:], v[6:], tree_mask=tree, return_lse=True)
    mask = torch.cat([tree.new_ones(3, 6), tree], dim=1)
    _expect_causal(q[6:], k, v, mask=mask).check(out[None], lse[None])


def test_a_batch_invariant_cache_gives_the_same_bits_in_any_chunks(make):
    cache, (q, k, v) = _new_cache(make, pages=40, batch_invariant=True), _qkv(make, 300)

    def in_chunks(sizes):
        sequence, outs = cache.add(), []
        for rows in zip(q.split(sizes), k.split(sizes), v.split(sizes), strict=True):
            step = cache.append([sequence], counts=[len(rows[0])])
            outs.append(step.attention(0, *rows))
            step.commit()
        return torch.cat(outs)

    assert torch.equal(in_chunks([300]), in_chunks([170, 129, 1]))


def _families(mirror):
    """Two groups with long prefixes of their own, interleaved, and a sequence that shares none."""
    parents = [mirror.computed(range(start, start + 700)) for start in (0, 1000)]
    sequences = [mirror.fork(parents[index % 2]) for index in range(12)]
    sequences.insert(3, mirror.computed(range(5000, 5300)))
    mirror.run(sequences, [[index] * (1 + 5 * index) for index in range(13)])
    return sequences


def test_shared_prefixes_give_the_dense_result(make):
    mirror = MirroredCache(make, pages=200)
    sequences = _families(mirror)
    mirror.run(sequences, [[1]] * 13)
    mirror.run(sequences, [[2]] * 12 + [[2] * 40])
    mirror.run(sequences, [[3]] * 13, window=100)


def _check_refills(mirror, step, rows, compute):
    """Lengths, tables, groups and the number of sequences all change between the refills."""
    sequences = _families(mirror)
    for token, batch in enumerate([sequences, sequences[2:5], [], sequences[::-1]]):
        chunks = [[token]] * len(batch)
        positions = [len(mirror.tokens[sequence]) for sequence in batch]
        assert mirror.append(batch, chunks, step) is step
        assert step.positions[: len(batch)].tolist() == positions
        for layer in range(LAYERS if batch else 0):
            for static, new in zip(rows[layer], mirror.new_rows(layer, batch, chunks), strict=True):
                static[: len(batch)] = new
        outs = compute()
        step.commit()
        for layer, out in enumerate(outs):
            assert not out[len(batch) :].any()
            if batch:
                q = rows[layer][0][: len(batch)]
                mirror.expectation(layer, batch, chunks, q).check(out[: len(batch)])
    for sequence in sequences:
        assert mirror.match(mirror.tokens[sequence]) == len(mirror.tokens[sequence])


def _all_layers(step, rows):
    return [step.attention(layer, *rows[layer]) for layer in range(LAYERS)]


def test_a_fixed_step_is_refilled(make):
    mirror = MirroredCache(make, pages=200)
    step = mirror.cache.fixed_step(16, 800, shared_prefixes=True)
    rows = [_qkv(make, 16) for _ in range(LAYERS)]
    _check_refills(mirror, step, rows, lambda: _all_layers(step, rows))


@pytest.fixture
def on_gpu():
    return Maker("cuda", torch.bfloat16)


def _captured(step, rows):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outs = _all_layers(step, rows)

    def replay():
        graph.replay()
        return outs

    return replay


@pytest.mark.gpu
@pytest.mark.parametrize(("shared_prefixes", "max_length"), [(False, 800), (True, 1 << 18)])
def test_one_graph_serves_changing_steps(on_gpu, shared_prefixes, max_length):
    """Of a very wide block table, only the columns in use are uploaded."""
    mirror = MirroredCache(on_gpu, pages=200)
    step = mirror.cache.fixed_step(16, max_length, shared_prefixes=shared_prefixes)
    rows = [_qkv(on_gpu, 16) for _ in range(LAYERS)]
    _all_layers(step, rows)
    _check_refills(mirror, step, rows, _captured(step, rows))


@pytest.mark.gpu
def test_capturing_a_step_does_not_finish_it(on_gpu):
    mirror = MirroredCache(on_gpu, pages=4)
    sequence, tokens = mirror.add(), [1, 2, 3]
    step = mirror.append([sequence], [tokens])
    rows = [mirror.new_rows(layer, [sequence], [tokens]) for layer in range(LAYERS)]
    step.attention(0, *rows[0])
    replay = _captured(step, rows)
    assert mirror.match(tokens) == 0
    replay()
    step.commit()
    assert mirror.match(tokens) == 3


@pytest.mark.gpu
def test_steps_queued_far_ahead_of_the_gpu_keep_their_own_tables(on_gpu):
    cache = _new_cache(on_gpu)
    sequence, step, seen = cache.add(), cache.fixed_step(1, 128), []
    torch.cuda._sleep(200_000_000)
    for _ in range(20):
        cache.append([sequence], counts=[1], step=step).commit()
        seen.append(step.positions.clone())
    assert torch.cat(seen).tolist() == list(range(20))


def test_a_compiled_function_may_call_a_step():
    make = Maker("cpu", torch.float32)
    cache, (q, k, v) = _new_cache(make), _qkv(make, 5)
    step = cache.append([cache.add()], counts=[5])
    out = torch.compile(lambda q: step.attention(0, 2 * q, k, v), backend="eager")(q)
    _expect_causal(2 * q, k, v).check(out[None])
