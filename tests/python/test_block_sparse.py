"""Block masks, and the empty and full tiles of dense masks, in both passes and on every path."""

import io
import math

import numpy as np
import pytest
import torch

import tilewise
from inputs import assert_rows, check_attention, laid_out
from training import (
    assert_same_bits,
    check_both_passes,
    check_gradients,
    gradients,
    named,
    random_d_out,
)


def random_blocks(make, *lead, queries, keys, size=128):
    down, across = size if isinstance(size, tuple) else (size, size)
    shape = (*lead, math.ceil(queries / down), math.ceil(keys / across))
    return {"block_mask": make.coin(*shape, probability=0.45), "block_size": size}


@pytest.mark.parametrize("size", [64, 128, (16, 48)], ids=str)
def test_forward_on_every_path(each, size):
    blocks = random_blocks(each, 2, 4, queries=300, keys=650, size=size)
    check_attention(*each.qkv(300, 650, batch=2, heads=4, kv_heads=2), **blocks)


@pytest.mark.parametrize("size", [128, (48, 16)], ids=str)
def test_backward_on_every_path(each_backward, size):
    make = each_backward
    blocks = random_blocks(make, 2, 4, queries=400, keys=450, size=size)
    arguments = named(make.qkv(400, 450, batch=2, heads=4, kv_heads=2), **blocks, causal=True)
    check_gradients(arguments, random_d_out(make, arguments))


@pytest.mark.parametrize("queries", [1, 3])
def test_few_queries(each, queries):
    blocks = random_blocks(each, 2, 4, queries=queries, keys=2100, size=64)
    check_attention(*each.qkv(queries, 2100, batch=2, heads=4, kv_heads=2), **blocks, causal=True)


@pytest.mark.parametrize("lead", [(), (3,), (2, 1), (1, 3)], ids=str)
def test_broadcast_over_batch_and_heads(make, lead):
    blocks = random_blocks(make, *lead, queries=260, keys=390)
    check_both_passes(make, named(make.qkv(260, 390, batch=2, heads=3), **blocks))


@pytest.mark.parametrize(("dim", "dtype"), [(128, None), (256, None), (64, torch.float32)])
@pytest.mark.parametrize("size", [64, 128])
def test_other_heads_and_types(make, dim, dtype, size):
    make.dtype = dtype or make.dtype
    blocks = random_blocks(make, 2, queries=500, keys=700, size=size)
    check_both_passes(make, named(make.qkv(500, 700, heads=2, dim=dim), **blocks))


def test_any_strides(make):
    blocks = random_blocks(make, 2, 2, queries=260, keys=390)
    blocks["block_mask"] = laid_out(blocks["block_mask"], "reversed_axes")
    check_both_passes(make, named(make.qkv(260, 390, batch=2, heads=2), **blocks))


@pytest.mark.parametrize("deterministic", [False, True])
def test_with_a_window_lengths_dropout_and_a_learned_bias(make, deterministic):
    arguments = named(
        make.qkv(330, 520, batch=2, heads=2),
        **random_blocks(make, 2, 2, queries=330, keys=520, size=64),
        window=(300, 40),
        key_lengths=make.integers([520, 333]),
        bias=make.normal(330, 520),
        dropout=0.2,
        deterministic=deterministic,
    )
    check_gradients(arguments, random_d_out(make, arguments))


def test_the_bias_of_an_unlisted_block_gets_a_gradient_of_zero(make):
    blocks = torch.eye(2, dtype=torch.bool, device=make.device)
    arguments = named(make.qkv(256, 256), block_mask=blocks, bias=make.normal(256, 256))
    d_bias = check_gradients(arguments, random_d_out(make, arguments))["bias"]
    assert not d_bias[:128, 128:].any()
    assert d_bias[:128, :128].all()


@pytest.mark.parametrize("lead", [(), (4, 2)], ids=str)
def test_packed_sequences_count_their_own_blocks(make, lead):
    arguments = named(
        make.qkv(570, 700, batch=None, heads=2),
        **random_blocks(make, *lead, queries=300, keys=410, size=64),
        q_offsets=make.offsets([70, 0, 300, 200]),
        k_offsets=make.offsets([90, 10, 410, 190]),
        causal=True,
    )
    check_both_passes(make, arguments)


@pytest.mark.timeout(120)
def test_case_21_several_empty_rows_of_blocks_in_a_row(each):
    q, k, v = (x[0] for x in each.probe(1100, 1100))
    blocks = torch.zeros(7, 7, dtype=torch.bool, device=each.device)
    blocks[[0, 5], 0] = True
    offsets = each.offsets([800, 300])
    with each.path.forced(splits=3):
        out, lse = tilewise.attention(
            q, k, v, q_offsets=offsets, k_offsets=offsets, block_mask=blocks, return_lse=True
        )
    first, second = (v[start : start + 128].double().mean().item() for start in (0, 800))
    rows = [first] * 128 + [0] * 512 + [first] * 128 + [0] * 32 + [second] * 128 + [0] * 172
    assert_rows(out, rows)
    assert torch.equal(lse[0] == -math.inf, out[:, 0, 0] == 0)


def test_nothing_listed(make):
    blocks = torch.zeros(2, 3, dtype=torch.bool, device=make.device)
    arguments = named(make.qkv(200, 300, heads=2), block_mask=blocks)
    assert not tilewise.attention(**arguments).any()
    assert not any(x.any() for x in gradients(arguments, random_d_out(make, arguments)).values())


def test_rows_of_very_different_lengths_in_more_items_than_multiprocessors(make):
    length, heads = (2048, 65) if make.device == "cuda" else (1024, 2)
    blocks = torch.eye(length // 128, dtype=torch.bool, device=make.device)
    blocks[0] = blocks[:, 0] = blocks[5, :4] = True
    check_both_passes(make, named(make.qkv(length, length, heads=heads), block_mask=blocks))


def skipping_options(make, kind, length):
    """Both hide keys 256 to 639 from every query, and more from some."""
    blocks = make.coin(length // 128, length // 128)
    blocks[:, 0], blocks[:, 2:5] = True, False
    if kind == "block_mask":
        return {"block_mask": blocks}
    mask = blocks.repeat_interleave(128, 0).repeat_interleave(128, 1)
    mask[:, 900:] &= make.coin(length, length - 900)
    return {"mask": mask}


@pytest.mark.parametrize("kind", ["block_mask", "mask"])
def test_empty_tiles_are_not_read(make, kind):
    """A tile that was multiplied by weights of 0 would spread its NaN."""
    arguments = named(make.qkv(1024, 1024), **skipping_options(make, kind, 1024))
    arguments["deterministic"] = True
    d_out = random_d_out(make, arguments)
    out, clean = tilewise.attention(**arguments), check_gradients(arguments, d_out)
    # A tile of a dense mask need not start on a block.
    arguments["k"][:, 384:512] = arguments["v"][:, 384:512] = math.nan
    assert torch.equal(tilewise.attention(**arguments), out)
    assert_same_bits(gradients(arguments, d_out), clean)


@pytest.mark.parametrize("form", ["whole", "padding", "queries", "odd_start", "spaced", "packed"])
def test_dense_masks_with_empty_full_and_mixed_tiles(make, form):
    length = 1100
    mask = make.coin(2, 2, 6, 6).repeat_interleave(200, 2).repeat_interleave(200, 3)
    mask = mask[..., :length, :length].contiguous()
    mask[..., 63, 127] = ~mask[..., 63, 127]
    mask[..., -1, -1] = ~mask[..., -1, -1]
    options = {"mask": mask}
    if form in ("padding", "queries"):
        options["mask"] = mask[:, :1, :1] if form == "padding" else mask[..., :1]
    elif form in ("odd_start", "spaced"):
        options["mask"] = laid_out(mask, form)
    elif form == "packed":
        offsets = make.offsets([130, 970])
        options = {"mask": mask[0], "q_offsets": offsets, "k_offsets": offsets}
    tensors = make.qkv(length, length, batch=None if form == "packed" else 2, heads=2, kv_heads=1)
    check_both_passes(make, named(tensors, **options))


def test_a_dense_mask_and_a_block_mask_together(make):
    blocks = random_blocks(make, queries=1024, keys=1024, size=64)
    options = skipping_options(make, "mask", 1024)
    check_both_passes(make, named(make.qkv(1024, 1024), **blocks, **options))


@pytest.mark.gpu
def test_a_replayed_graph_reads_the_block_mask_again():
    q, k, v = torch.randn(3, 1, 512, 2, 64, dtype=torch.bfloat16, device="cuda")
    blocks = torch.eye(4, dtype=torch.bool, device="cuda")
    tilewise.attention(q, k, v, block_mask=blocks)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = tilewise.attention(q, k, v, block_mask=blocks)
    blocks[:, 1] = True
    graph.replay()
    assert torch.equal(out, check_attention(q, k, v, block_mask=blocks)[0])


def test_numpy():
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 128, 1, 8))
    out = tilewise.attention(q, k, v, block_mask=np.eye(2, dtype=bool), block_size=64)
    np.testing.assert_allclose(out[:, 64:], tilewise.attention(q[:, 64:], k[:, 64:], v[:, 64:]))


def test_compiled_exported_and_mapped():
    class Sparse(torch.nn.Module):
        def forward(self, q, blocks):
            return tilewise.attention(q, q, q, block_mask=blocks, block_size=(32, 16))

    q, blocks = torch.randn(1, 64, 2, 8, requires_grad=True), torch.rand(3, 2, 4) < 0.5
    expected = Sparse()(q, blocks[0])
    compiled = torch.compile(Sparse(), fullgraph=True, backend="aot_eager")(q, blocks[0])
    assert torch.equal(compiled, expected)
    assert torch.equal(*(torch.autograd.grad(x.sum(), q)[0] for x in (compiled, expected)))
    stored = io.BytesIO()
    torch.export.save(torch.export.export(Sparse(), (q, blocks[0])), stored)
    assert torch.equal(torch.export.load(stored).module()(q, blocks[0]), expected)
    assert torch.equal(torch.vmap(Sparse(), (None, 0))(q, blocks)[0], expected)


@pytest.mark.parametrize(
    ("shape", "size", "error", "message"),
    [
        ((2, 2), 128, ValueError, r"block_mask has shape \(2, 2\).* = \(2, 3\), for blocks of 128"),
        ((1, 1), 128, ValueError, r"block_mask has shape \(1, 1\)"),
        ((3,), (256, 128), ValueError, r"block_mask has shape \(3\)"),
        ((3, 2, 3), 128, ValueError, r"broadcasts to \(batch, heads, blocks of queries"),
        ((2, 3), 100, ValueError, "block size is 100 queries; expected a positive multiple of 16"),
        ((2, 3), (128, 0), ValueError, "block size is 0 keys"),
        ((2, 3), 128.0, TypeError, "block_size is 128.0; it must be an integer or a pair"),
        ((2, 3), (128,), TypeError, r"block_size is \(128,\)"),
    ],
)
def test_bad_shapes_and_sizes(make, shape, size, error, message):
    blocks = torch.ones(shape, dtype=torch.bool, device=make.device)
    with pytest.raises(error, match=message):
        tilewise.attention(*make.qkv(200, 300, heads=2), block_mask=blocks, block_size=size)


def test_bad_types_and_too_few_blocks_for_a_packed_sequence():
    q, offsets = torch.randn(300, 1, 8), torch.tensor([0, 100, 300])
    packed = {"q_offsets": offsets, "k_offsets": offsets}
    with pytest.raises(TypeError, match="block_mask has dtype float32; expected bool"):
        tilewise.attention(q, q, q, block_mask=torch.ones(2, 2), **packed)
    with pytest.raises(ValueError, match="has 1 x 2 blocks, but sequence 1 needs 2 x 2"):
        tilewise.attention(q, q, q, block_mask=torch.ones(1, 2, dtype=torch.bool), **packed)
