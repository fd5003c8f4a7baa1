"""Attention on FP8 inputs, and on inputs that it is asked to quantise."""

import io
import math
from dataclasses import replace
from functools import partial

import pytest
import torch

import oracle
import paths
import tilewise
from inputs import Maker, assert_rows, laid_out
from paged_inputs import FLOAT8, Sequences, attend, every_feature
from training import for_oracle, named

# A GPU rounds the weights to FP8 too.
GPU_BOUND = 6e-2
OUTLIER_BOUND = 4.75e-2
HOPPER = [pytest.mark.gpu, pytest.mark.hopper]
cpu = Maker("cpu", torch.float32)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=HOPPER)])
def make(request):
    return Maker(request.param, torch.float32, paths.Path(request.param))


def float8_call(make, queries=150, keys=300, *, batch=2, sequences=2, **dims):
    """Each head of each sequence has another scale, and the scaled values are about normal."""
    tensors = make.qkv(queries, keys, batch=batch, heads=4, kv_heads=2, **dims)
    scales = {
        f"{name}_scale": (make.normal(sequences, x.shape[-2]).abs() + 0.25) / 32
        for name, x in zip("qkv", tensors, strict=True)
    }
    return named([(x * 32).to(FLOAT8) for x in tensors], **scales)


def dequantised(arguments):
    arguments = dict(arguments)
    for name, offsets in (("q", "q_offsets"), ("k", "k_offsets"), ("v", "k_offsets")):
        x, scale = arguments[name].double(), arguments.pop(f"{name}_scale", None)
        if scale is not None and offsets in arguments:
            lengths = arguments[offsets].diff()
            x *= scale.expand(len(lengths), x.shape[1]).repeat_interleave(lengths, 0)[..., None]
        elif scale is not None:
            x *= scale.expand(len(x), x.shape[2])[:, None, :, None]
        arguments[name] = x
    return arguments


def assert_near(out, lse, exact_out, exact_lse):
    assert (out.shape, lse.dtype) == (exact_out.shape, torch.float32)
    bound = GPU_BOUND if out.is_cuda else oracle.allowed_error(out.dtype, 0)
    assert oracle.relative_error(out, exact_out) <= bound
    assert not out[(exact_lse == -math.inf).mT].any()
    # An LSE's absolute error is its sum's relative one.
    lse_bound = GPU_BOUND if out.is_cuda else 2e-5
    torch.testing.assert_close(lse.double(), exact_lse, rtol=0, atol=lse_bound)


def check(arguments):
    exact = oracle.attention(**for_oracle(dequantised(arguments)))
    out, lse = tilewise.attention(**arguments, return_lse=True)
    assert out.dtype == torch.bfloat16
    assert_near(out, lse, *exact)
    return out, lse


@pytest.mark.parametrize("size", [32, 128])
def test_block_masks(make, size):
    blocks = make.coin(2, 4, math.ceil(300 / size), math.ceil(600 / size), probability=0.5)
    check(float8_call(make, 300, 600) | {"block_mask": blocks, "block_size": size})


OPTIONS = {
    "plain": lambda make: {},
    "causal": lambda make: {"causal": True, "scale": -0.2},
    "window": lambda make: {"window": (70, 9)},
    "softcap": lambda make: {"softcap": 1.0},
    "alibi": lambda make: {"alibi_slopes": make.normal(2, 4).abs() / 8},
    "sinks": lambda make: {"sinks": make.normal(4) + 6},
    "bias": lambda make: {"bias": make.normal(4, 150, 300, dtype=torch.bfloat16)},
    "mask": lambda make: {"mask": make.coin(2, 1, 150, 300) & make.coin(150, 1, probability=0.9)},
    "dropout": lambda make: {"dropout": 0.3},
}


@pytest.mark.parametrize("option", OPTIONS)
def test_each_option(make, option):
    check(float8_call(make) | OPTIONS[option](make))


@pytest.mark.parametrize("path", paths.as_parameters(paths.CPU_PATHS))
@pytest.mark.parametrize(("queries", "dim"), [(70, 64), (1, 64), (1, 37), (30, 512)])
def test_every_cpu_path(path, queries, dim):
    with path.forced():
        check(float8_call(cpu, queries, 150, dim=dim) | {"causal": True})


@pytest.mark.parametrize(("dim", "value_dim"), [(128, 128), (256, 256), (192, 128), (80, 80)])
def test_head_dimensions(make, dim, value_dim):
    check(float8_call(make, dim=dim, value_dim=value_dim) | {"causal": True})


@pytest.mark.sanitizer
@pytest.mark.parametrize(
    ("dim", "layout"), [(37, "contiguous"), (64, "heads_first"), (64, "odd_start"), (64, "spaced")]
)
def test_odd_dimensions_and_strides(make, dim, layout):
    arguments = float8_call(make, dim=dim)
    check(arguments | {name: laid_out(arguments[name], layout) for name in "qkv"})


@pytest.mark.sanitizer
@pytest.mark.parametrize("splits", [1, 3])
def test_packed_sequences_have_their_own_scales(make, splits):
    offsets = {
        "q_offsets": make.offsets([9, 0, 3, 138]),
        "k_offsets": make.offsets([131, 7, 0, 162]),
    }
    with make.path.forced(splits):
        check(float8_call(make, batch=None, sequences=4) | offsets | {"causal": True})


def test_without_scales(make):
    check(named([x.to(FLOAT8) for x in make.qkv(150, 300, batch=2, heads=4, kv_heads=2)]))


def test_scales_broadcast_and_have_any_floating_type(make):
    arguments = float8_call(make)
    q_scale, k_scale, v_scale = (arguments[f"{name}_scale"] for name in "qkv")
    check(arguments | {"q_scale": q_scale[0, 0], "k_scale": k_scale[0], "v_scale": v_scale[:, :1]})
    check(arguments | {"q_scale": q_scale.half(), "k_scale": k_scale.double().mT})


@pytest.mark.parametrize("name", ["q_scale", "k_scale", "v_scale"])
def test_zero_and_negative_scales(make, name):
    arguments = float8_call(make)
    arguments[name][0, 0] = 0
    arguments[name][1] *= -1
    check(arguments | {"causal": True})


@pytest.mark.sanitizer
def test_nan_past_a_key_length_changes_no_bit(make):
    arguments = float8_call(make) | {"key_lengths": make.integers([19, 257])}
    clean = check(arguments)
    for name in "kv":
        arguments[name][0, 19:] = arguments[name][1, 257:] = math.nan
    torch.testing.assert_close(check(arguments), clean, rtol=0, atol=0)


def test_nan_in_a_query_stays_in_its_row(make):
    arguments = float8_call(make)
    arguments["q"][1, 77, 2, 5] = math.nan
    out = tilewise.attention(**arguments)
    assert out[1, 77, 2].isnan().all()
    assert out.isnan().sum() == 64


@pytest.mark.parametrize("queries", [1, 150])
def test_split_keys(make, queries):
    with make.path.forced(splits=3):
        check(float8_call(make, queries, 900))


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 5, 5), (2, 0, 5), (2, 150, 0)])
def test_empty_dimensions(make, batch, queries, keys):
    check(float8_call(make, queries, keys, batch=batch, sequences=batch))


@pytest.mark.parametrize("quantize", [False, True], ids=["float8", "quantize"])
def test_a_long_sum_loses_nothing(make, quantize):
    v = make.full(1, 131_072, 1, 64, value=1)
    v[:, 65_536:] = 2
    q, v = (x.to(torch.bfloat16 if quantize else FLOAT8) for x in (v[:, :128] * 0, v))
    with make.path.forced(splits=1):
        assert_rows(tilewise.attention(q, v, v, quantize=quantize), [1.5] * 128)


def paged_call(make, q_lengths, k_lengths, layout, **shape):
    """Returns the sequences, with their queries dequantised, and a call over them."""
    sequences = Sequences.random(make, q_lengths, k_lengths, float8=True, **shape)
    q, q_scale = (sequences.q * 16).to(FLOAT8), (make.normal(4).abs() + 0.25) / 16
    inputs = replace(sequences, q=sequences.q * 16).paged(**layout)
    inputs = inputs._replace(q=inputs.q.to(FLOAT8), q_scale=q_scale)
    return replace(sequences, q=q.double() * q_scale[:, None]), inputs


def check_paged(sequences, inputs, **options):
    out, lse = attend(inputs, **options)
    assert out.dtype == torch.bfloat16
    expectation = sequences.expectation(**options)
    assert_near(out, lse, expectation.out, expectation.lse)


@pytest.mark.sanitizer
@pytest.mark.parametrize(("page_size", "dim"), [(16, 128), (3, 40)])
def test_pages_with_decodes_and_chunks(make, page_size, dim):
    call = paged_call(make, [1, 150, 0, 4], [700, 410, 9, 129], {"page_size": page_size}, dim=dim)
    check_paged(*call, causal=True)


def test_pages_with_only_decodes(make):
    check_paged(*paged_call(make, [1] * 4, [3000, 0, 1, 129], {"packed": False}, dim=128))


def test_pages_with_options(make):
    call = paged_call(make, [70, 70], [300, 90], {"packed": False, "left": 50})
    check_paged(*call, window=(50, 0), **every_feature(make))
    call = paged_call(make, [70, 70], [300, 90], {})
    check_paged(*call, causal=True, tree_mask=make.coin(140, 70), batch_invariant=True)


def test_a_step_takes_float8_queries(make):
    arguments = float8_call(make, 150, 150, batch=1, sequences=1, dim=128)
    scales = {name: torch.full_like(arguments[name], 1 / 32) for name in ("k_scale", "v_scale")}
    exact = dequantised(arguments | scales)
    cache = tilewise.PagedKVCache(1, 2, 128, pages=10, dtype=FLOAT8, device=make.device, **scales)
    step = cache.append([cache.add()], counts=[150])
    q, k, v = arguments["q"][0], exact["k"][0].bfloat16(), exact["v"][0].bfloat16()
    out, lse = step.attention(0, q, k, v, q_scale=arguments["q_scale"][0], return_lse=True)
    assert out.dtype == torch.bfloat16
    assert_near(out[None], lse[None], *oracle.attention(**exact, causal=True))
    # Its plan must not serve a call that has no scale.
    unscaled = oracle.attention(**exact | {"q": q[None]}, causal=True, scale=1 / 512)
    out, lse = step.attention(0, q, scale=1 / 512, return_lse=True)
    assert_near(out[None], lse[None], *unscaled)


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize(("outliers", "bound"), [(0, GPU_BOUND), (1e-3, OUTLIER_BOUND)])
def test_the_error_of_quantising(outliers, bound):
    make = Maker("cuda", torch.float32)
    q, k, v = (
        (x + 10 * make.normal(*x.shape) * make.coin(*x.shape, probability=outliers)).bfloat16()
        for x in make.qkv(4096, 4096, heads=4, dim=128)
    )
    exact = oracle.attention(q, k, v)[0]
    error = oracle.relative_error(tilewise.attention(q, k, v, quantize=True), exact)
    assert oracle.allowed_error(torch.bfloat16, 0) < error <= bound  # so it did quantise


def check_quantised(tensors, **options):
    """A few rows err by more than many do, so only the output as a whole is held to the bound."""
    out, lse = tilewise.attention(*tensors, quantize=True, return_lse=True, **options)
    assert out.dtype == tensors[0].dtype
    if not out.is_cuda:
        assert torch.equal(out, tilewise.attention(*tensors, **options))
    exact_out, exact_lse = oracle.attention(*tensors, **options)
    assert oracle.relative_error(out, exact_out) <= GPU_BOUND
    seen = exact_lse != -math.inf
    assert torch.equal(lse != -math.inf, seen)
    assert (lse[seen] - exact_lse[seen]).square().mean().sqrt() <= GPU_BOUND


def halves(make, dtype=torch.bfloat16, batch=2, **dims):
    return [x.to(dtype) for x in make.qkv(150, 300, batch=batch, heads=4, kv_heads=2, **dims)]


@pytest.mark.parametrize(
    ("dtype", "dim"), [(torch.float16, 64), (torch.bfloat16, 256)], ids=paths.name_of
)
def test_quantize_keeps_the_type(make, dtype, dim):
    check_quantised(halves(make, dtype, dim=dim), causal=True)


@pytest.mark.sanitizer
def test_quantize_packed_with_odd_dimensions_and_strides(make):
    tensors = [laid_out(x, "odd_start") for x in halves(make, batch=None, dim=37, value_dim=50)]
    offsets = make.offsets([9, 0, 3, 138]), make.offsets([131, 7, 0, 162])
    check_quantised(tensors, q_offsets=offsets[0], k_offsets=offsets[1], causal=True)


def test_quantize_with_options(make):
    check_quantised(halves(make), window=(90, 0), mask=make.coin(300), **every_feature(make))


def test_quantize_ignores_what_lies_past_a_key_length(make):
    q, k, v = halves(make)
    for x in (k, v):
        x[0, 19:], x[1, 257:] = math.nan, 1e30
    check_quantised((q, k, v), key_lengths=make.integers([19, 257]))


def test_quantize_follows_the_size_of_its_inputs(make):
    q, k, v = halves(make)
    check_quantised((q * 2**20, k * 2**-20, v * 2**30))
    check_quantised((q * 0, k, v * 0))


@pytest.mark.gpu
@pytest.mark.hopper
def test_a_gpu_refuses_wide_heads():
    with pytest.raises(ValueError, match="256"):
        tilewise.attention(**float8_call(Maker("cuda", torch.float32), dim=264))


class Layer(torch.nn.Module):
    def forward(self, q, k, v, q_scale, k_scale, v_scale):
        scales = {"k_scale": k_scale[0], "v_scale": v_scale[0]}
        return (
            *tilewise.attention(q, k, v, q_scale=q_scale, return_lse=True, **scales),
            tilewise.attention(q, k, v, v_scale=v_scale),
            tilewise.paged_attention(q, k, v, None, None, q_scale=q_scale[0], **scales),
            tilewise.attention(q.half(), k.half(), v.half(), scale=1e-4, quantize=True),
        )


def exported(module, tensors):
    saved = io.BytesIO()
    torch.export.save(torch.export.export(module, tensors), saved)
    return torch.export.load(saved).module()


@pytest.mark.parametrize("way", ["compile", "export", "autocast"])
def test_tracing_and_autocast_change_nothing(way):
    tensors = tuple(float8_call(cpu, 5, 9).values())
    if way == "autocast":
        run = torch.autocast("cpu", torch.float16)(Layer().forward)
    elif way == "export":
        run = exported(Layer(), tensors)
    else:
        run = torch.compile(Layer(), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(run(*tensors), Layer()(*tensors), rtol=0, atol=0)


def test_shapes_and_types_are_known_without_memory():
    tensors = tuple(float8_call(cpu, 5, 9, value_dim=7).values())
    results = Layer()(*tensors), Layer()(*(x.to("meta") for x in tensors))
    real, meta = ([(x.shape, x.dtype) for x in result] for result in results)
    assert meta == real


def test_quantize_reaches_the_library_through_the_operator():
    run = torch.compile(partial(tilewise.attention, quantize=True), fullgraph=True, backend="eager")
    with pytest.raises(TypeError, match="quantize was set and q has dtype float32"):
        run(*cpu.qkv(2, 2))


def test_vmap_over_scales_and_over_inputs():
    arguments = float8_call(cpu, 5, 9)
    q, k, v, scales = (arguments[name] for name in ("q", "k", "v", "q_scale"))
    for run, samples in [
        (
            lambda x: tilewise.attention(q, k, v, q_scale=x),
            torch.stack([scales, -scales, 2 * scales]),
        ),
        (lambda x: tilewise.attention(x, k, v, scale=1e-4), torch.stack([q, q[[1, 0]]])),
    ]:
        assert torch.equal(torch.vmap(run)(samples), torch.stack([run(x) for x in samples]))


@pytest.mark.parametrize("name", ["q", "v", "k_scale", "sinks"])
def test_gradients_are_refused(name):
    arguments = float8_call(cpu, 5, 9) | {"sinks": cpu.normal(4)}
    arguments[name].requires_grad_()
    with pytest.raises(NotImplementedError, match=f"^{name} requires a gradient, but FP8"):
        tilewise.attention(**arguments)
    with torch.no_grad():
        check(arguments)


def test_quantize_refuses_gradients():
    q, k, v = halves(cpu)
    with pytest.raises(NotImplementedError, match="k requires a gradient, but FP8"):
        tilewise.attention(q, k.requires_grad_(), v, quantize=True)
    with pytest.raises(NotImplementedError, match="q requires a gradient, but FP8"):
        torch.func.grad(lambda q: tilewise.attention(q, q, q, quantize=True).sum())(q)


def test_wrong_arguments_are_named():
    arguments, sixteen_bits = float8_call(cpu), named(halves(cpu))
    for changes, kind, message in [
        ({"k": sixteen_bits["k"]}, TypeError, "k has dtype bfloat16; expected float8_e4m3fn"),
        ({"q": sixteen_bits["q"]}, TypeError, "k has dtype float8_e4m3fn; expected bfloat16"),
        ({"v": arguments["v"].to(torch.float8_e5m2)}, TypeError, "v has dtype torch.float8_e5m2"),
        (sixteen_bits, ValueError, "q_scale was given with inputs of bfloat16"),
        ({"quantize": True}, TypeError, "quantize was set and q has dtype float8_e4m3fn"),
        ({"q_scale": 0.5}, TypeError, "q_scale is a float; it must be a torch.Tensor"),
        ({"v_scale": torch.tensor(1)}, TypeError, "v_scale has dtype int64"),
        ({"k_scale": torch.ones(4)}, ValueError, r"k_scale.*\(sequences, kv_heads\) = \(2, 2\)"),
        ({"q_scale": torch.ones(3, 2, 4)}, ValueError, r"q_scale.*\(sequences, heads\) = \(2, 4\)"),
    ]:
        with pytest.raises(kind, match=message):
            tilewise.attention(**arguments | changes)


def test_wrong_arguments_over_pages_are_named():
    _, inputs = paged_call(cpu, [1], [20], {})
    with pytest.raises(ValueError, match="q_scale was given with a q of float32"):
        attend(inputs._replace(q=inputs.q.float()))
    with pytest.raises(ValueError, match=r"q_scale has shape \(2\); expected \(heads\) = \(4\)"):
        attend(inputs._replace(q_scale=inputs.k_scale))

    cache = tilewise.PagedKVCache(1, 2, 64, pages=1, dtype=FLOAT8)
    step, k = cache.append([cache.add()], counts=[1]), cpu.normal(1, 2, 64)
    with pytest.raises(ValueError, match="a q of float8_e4m3fn cannot be rotated"):
        step.attention(0, inputs.q, k, k, rotary_cos=k[0, :, :8], rotary_sin=k[0, :, :8])
    with pytest.raises(TypeError, match="k has dtype float8_e4m3fn"):
        step.attention(0, inputs.q, k.to(FLOAT8), k.to(FLOAT8))
