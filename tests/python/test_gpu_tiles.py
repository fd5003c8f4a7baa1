"""Each of Hopper's tilings that only some head dimensions or lengths take."""

import pytest

import paths
from inputs import check_attention
from training import check_gradients, named, random_d_out

pytestmark = [pytest.mark.gpu, pytest.mark.hopper]


@pytest.mark.parametrize("force", ["warpgroups=3", "warpgroups=3,pack=1", "tile_keys=64"])
@pytest.mark.parametrize("dim", [72, 96, 112, 128])
def test_forward(gpu, dim, force):
    tensors = gpu.qkv(500, 611, batch=7, heads=8, kv_heads=4, dim=dim)
    with paths.Path("cuda", force).forced():
        check_attention(*tensors)
        check_attention(*tensors, causal=True)


# The first, the last or a middle item of a block may have no rows for one or two warpgroups.
@pytest.mark.parametrize("queries", [65, 193, 300, 1024])
@pytest.mark.parametrize("force", ["warpgroups=3,pack=0", "warpgroups=3,pack=1"])
def test_warpgroups_without_rows(gpu, queries, force):
    tensors = gpu.qkv(queries, 400, batch=9, heads=20, kv_heads=10)
    with paths.Path("cuda", force).forced():
        for options in ({}, {"causal": True}, {"window": (100, 0)}):
            check_attention(*tensors, **options)


# Two multiprocessors are left to a pass that adds up dQ, so each takes several items.
@pytest.mark.parametrize(
    "force",
    [
        "group_parts=1,spare=130,ordered=0",
        "group_parts=1,ordered=1,blocks=2",
        "group_parts=2,fused=0",
    ],
)
@pytest.mark.parametrize(
    ("dim", "value_dim"),
    [(40, 40), (72, 72), (96, 96), (104, 128), (160, 160), (192, 128), (128, 256), (256, 256)],
)
def test_backward(gpu, dim, value_dim, force):
    tensors = gpu.qkv(301, 333, batch=2, heads=4, kv_heads=2, dim=dim, value_dim=value_dim)
    for options in ({}, {"causal": True, "key_lengths": gpu.integers([333, 150])}):
        arguments = named(tensors, **options)
        with paths.Path("cuda", force).forced():
            check_gradients(arguments, random_d_out(gpu, arguments))


@pytest.mark.sanitizer
@pytest.mark.parametrize("dim", [80, 192])
def test_backward_with_more_items_than_multiprocessors(gpu, dim):
    arguments = named(gpu.qkv(200, 260, batch=6, heads=8, dim=dim), window=(70, 0))
    for force in ("fused=0", "fused=1"):
        with paths.Path("cuda", force).forced():
            check_gradients(arguments, random_d_out(gpu, arguments))
