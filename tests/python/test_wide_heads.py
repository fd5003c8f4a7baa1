"""Head dimensions above 256."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import oracle
import paths
import tilewise
from inputs import Maker, check_attention, laid_out
from paged_inputs import Sequences, every_feature
from tilewise.flash_attn import flash_attn_func
from training import check_both_passes, named

DIMS = pytest.mark.parametrize(("dim", "value_dim"), [(264, 264), (320, 512), (512, 512)])


def qkv(make, dim=512, value_dim=512, batch=1):
    return make.qkv(70, 150, batch=batch, heads=4, kv_heads=2, dim=dim, value_dim=value_dim)


@pytest.fixture
def bfloat16(device):
    return Maker(device, torch.bfloat16)


@DIMS
def test_both_passes(make, dim, value_dim):
    check_both_passes(make, named(qkv(make, dim, value_dim), causal=True))


@pytest.mark.parametrize("dtype", paths.CPU_DTYPES, ids=paths.name_of)
@pytest.mark.parametrize("path", paths.as_parameters(paths.BACKWARD_CPU_PATHS))
def test_every_cpu_path_and_type(path, dtype):
    make = Maker("cpu", dtype)
    with path.forced():
        check_both_passes(make, named(make.qkv(67, 70, dim=512), causal=True))
        check_both_passes(make, named(make.qkv(8, 20, heads=4, dim=509, value_dim=511)))
        for dim in (576, 575):
            sequences = Sequences.random(make, [1, 14, 1], [70, 20, 17], dim=dim, value_dim=512)
            sequences.check(causal=True)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=paths.name_of)
def test_the_other_gpu_types(dtype):
    make = Maker("cuda", dtype)
    check_both_passes(make, named(qkv(make), causal=True))


def test_every_option_at_once(make):
    heads = 32  # the error of a few slopes' gradient is mostly luck
    tensors = make.qkv(70, 150, batch=1, heads=heads, kv_heads=2, dim=512, value_dim=512)
    options = {"bias": make.normal(70, 150), "mask": make.coin(heads, 1, 150), "dropout": 0.1}
    check_both_passes(make, named(tensors, window=(90, 5), **options, **every_feature(make, heads)))


@pytest.mark.sanitizer
def test_packed(bfloat16):
    make = bfloat16
    offsets = {"q_offsets": make.offsets([3, 0, 67]), "k_offsets": make.offsets([80, 5, 65])}
    check_both_passes(make, named(qkv(make, batch=None), causal=True, **offsets))


@pytest.mark.sanitizer
def test_odd_dimensions_and_strides(bfloat16):
    tensors = [laid_out(x, "odd_start") for x in qkv(bfloat16, 301, 259)]
    check_both_passes(bfloat16, named(tensors))


def test_split_keys_with_nan_past_their_length(make):
    q, k, v = qkv(make)
    k[:, 131:], v[:, 131:] = torch.nan, torch.nan
    with paths.Path(make.device).forced(splits=3):
        check_attention(q, k, v, key_lengths=make.integers([131]))


def test_merge_and_its_gradients(make):
    tensors = [x.requires_grad_() for x in qkv(make)]
    q, k, v = tensors
    halves = zip(k.chunk(2, dim=1), v.chunk(2, dim=1), strict=True)
    out, lse = tilewise.merge(*(tilewise.attention(q, *kv, return_lse=True) for kv in halves))
    expectation, d_out = oracle.Expectation(*tensors), make.normal(*out.shape)
    expectation.check(out, lse)
    results = (out, expectation.out, expectation.standard_out)
    oracle.assert_within_rule(*(torch.autograd.grad(x, k, d_out.to(x.dtype))[0] for x in results))


@pytest.mark.parametrize(("dim", "value_dim"), [(264, 264), (512, 512), (576, 320)])
def test_pages(make, dim, value_dim):
    sequences = Sequences.random(make, [1, 70, 0, 3], [300, 90, 9, 3], dim=dim, value_dim=value_dim)
    sequences.check(causal=True)


@pytest.mark.sanitizer
def test_decoding_from_float8_pages(bfloat16):
    sequences = Sequences.random(bfloat16, [1] * 4, [300, 90, 1, 33], dim=512, float8=True)
    sequences.check(sequences.paged(packed=False))


def test_the_drop_ins(make):
    tensors = qkv(make)
    expectation = oracle.Expectation(*tensors)
    expectation.check(flash_attn_func(*tensors))
    heads_first = (x.transpose(1, 2) for x in tensors)
    out = tilewise.scaled_dot_product_attention(*heads_first, enable_gqa=True)
    expectation.check(out.transpose(1, 2))


def test_a_small_stack_is_enough():
    make = Maker("cpu", torch.float64)
    usual = threading.stack_size(128 << 10)  # musl's
    try:
        with ThreadPoolExecutor(1) as pool:
            tensors = [x.requires_grad_() for x in qkv(make)]
            out = pool.submit(tilewise.attention, *tensors).result()
            found = pool.submit(torch.autograd.grad, out, tensors, torch.ones_like(out)).result()
    finally:
        threading.stack_size(usual)
    exact = torch.autograd.grad(oracle.attention(*tensors)[0].sum(), tensors)
    torch.testing.assert_close(found, exact, rtol=0, atol=1e-11)


def test_wider_heads_are_refused():
    x = torch.zeros(1, 1, 1, 577)
    with pytest.raises(ValueError, match="q has head dimension 513; expected 1 to 512"):
        tilewise.attention(x[..., :513], x[..., :513], x[..., :8])
    with pytest.raises(ValueError, match="q has head dimension 577; expected 1 to 576"):
        tilewise.paged_attention(x, x, x[..., :8], None, None)
    with pytest.raises(ValueError, match="k has head dimension 577; expected 1 to 576"):
        tilewise.append_kv(x, None, x.clone(), slots=torch.tensor([[0]]))
