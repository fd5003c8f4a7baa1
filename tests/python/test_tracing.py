"""torch.compile, torch.export and the operators behind them."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import oracle
import tilewise
from inputs import Maker, run_python
from interfaces import WAYS_IN
from tilewise import _core, _torch_operators
from tilewise._call import Inputs, Options

cpu = Maker("cpu", torch.float32)


@pytest.fixture(autouse=True)
def _nothing_is_compiled_yet():
    torch.compiler.reset()


def results_and_gradients(run, tensors):
    tensors = [tensor.detach().requires_grad_() for tensor in tensors]
    torch.manual_seed(1)
    results = run(*tensors)
    results = results if isinstance(results, tuple) else (results,)
    return *results, *torch.autograd.grad(sum(x.square().sum() for x in results), tensors)


def assert_same_as_eager(traced, eager, tensors):
    calls = _core.call_count()
    found = results_and_gradients(traced, tensors)
    assert _core.call_count() >= calls + 2
    torch.testing.assert_close(found, results_and_gradients(eager, tensors), rtol=0, atol=0)


@WAYS_IN
def test_one_graph_serves_every_length(run):
    def layer(q, k, v):
        return run(q * 2, k, v) / 2

    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for length in (16, 23, 100):
            assert_same_as_eager(compiled, layer, cpu.qkv(length, length, heads=2))


def with_every_option(q, k, v, bias, slopes, sinks):
    return tilewise.attention(
        q,
        k,
        v,
        bias=bias,
        alibi_slopes=slopes,
        sinks=sinks,
        mask=bias.detach() > -1,
        key_lengths=torch.full(q.shape[:1], k.shape[1] - 1, device=q.device),
        window=(k.shape[1] // 2, 10**30),
        causal=True,
        scale=0.2,
        softcap=5.0,
        dropout=0.2,
        deterministic=True,
        return_lse=True,
    )


def tensors_for_every_option(make, batch, queries, keys):
    qkv = make.qkv(queries, keys, batch=batch, heads=4, kv_heads=2)
    return *qkv, make.normal(queries, keys), make.normal(4).abs() / 8, make.normal(4)


def test_every_option_compiles(make):
    compiled = torch.compile(with_every_option, backend="aot_eager", fullgraph=True, dynamic=True)
    for sizes in [(3, 9, 16), (5, 24, 32)]:
        assert_same_as_eager(compiled, with_every_option, tensors_for_every_option(make, *sizes))


@pytest.mark.parametrize("mask_shape", [(5, 7), (3, 1, 1, 7)], ids=str)
def test_broadcasting_compiles(mask_shape):
    run = tilewise.scaled_dot_product_attention
    tensors = [cpu.normal(*shape) for shape in [(2, 3, 4, 5, 8), (3, 1, 7, 8), (7, 8), mask_shape]]
    assert_same_as_eager(torch.compile(run, backend="aot_eager", fullgraph=True), run, tensors)


@pytest.mark.parametrize("value_heads", [2, 1])
def test_grouped_heads_compile_with_dynamic_shapes(value_heads):
    def run(q, k, v):
        return tilewise.scaled_dot_product_attention(q, k, v, enable_gqa=True)

    tensors = [cpu.normal(4, 5, 8), cpu.normal(2, 7, 8), cpu.normal(value_heads, 7, 8)]
    compiled = torch.compile(run, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_same_as_eager(compiled, run, tensors)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_numpy_scalars_compile(fullgraph):
    def run(q, k, v):
        return tilewise.attention(q, k, v, scale=1 / np.sqrt(8))

    compiled = torch.compile(run, backend="aot_eager", fullgraph=fullgraph)
    assert_same_as_eager(compiled, run, cpu.qkv(5, 7))


def test_autocast_compiles():
    def run(q, k, v):
        with torch.autocast("cpu", torch.bfloat16):
            return tilewise.attention(q, k, v)

    assert_same_as_eager(
        torch.compile(run, backend="aot_eager", fullgraph=True), run, cpu.qkv(9, 9)
    )


def test_inductor_agrees_on_strides():
    """Inductor asserts the strides of each result. With no arithmetic, it compiles no C++."""
    run = tilewise.scaled_dot_product_attention
    tensors = [cpu.normal(2, 3, length, 8).requires_grad_() for length in (5, 7, 7)]
    d_out = cpu.normal(2, 3, 5, 8)
    found, expected = (
        torch.autograd.grad(function(*tensors), tensors, d_out)
        for function in (torch.compile(run, fullgraph=True), run)
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_compiled_per_sample_gradients():
    run = torch.vmap(torch.func.grad(lambda q, k, v: tilewise.attention(q, k, v).square().sum()))
    tensors = [tensor[:, None] for tensor in cpu.qkv(5, 7, batch=3)]
    assert torch.equal(
        torch.compile(run, backend="aot_eager", fullgraph=True)(*tensors), run(*tensors)
    )


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_compiled_call_loses_no_tangent():
    q, k, v = cpu.qkv(4, 4)
    compiled = torch.compile(tilewise.attention, backend="eager")
    compiled(q, k, v)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no forward-mode"):
        compiled(forward_ad.make_dual(q, k), k, v)


class Layer(torch.nn.Module):
    def forward(self, q, k, v):
        part = tilewise.attention(q, k, v, causal=True, dropout=0.2, return_lse=True)
        return tilewise.merge(part, part)[0]


def export(strict):
    batch, queries, keys = torch.export.dims("batch", "queries", "keys")
    shapes = [{0: batch, 1: queries}, {0: batch, 1: keys}, {0: batch, 1: keys}]
    return torch.export.export(
        Layer(), cpu.qkv(5, 7, batch=3), dynamic_shapes=shapes, strict=strict
    )


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    assert_same_as_eager(export(strict).module(), Layer(), cpu.qkv(20, 33, batch=2))


def test_a_program_exported_for_inference_still_has_gradients():
    with torch.no_grad():
        program = export(strict=False)
    assert_same_as_eager(program.module(), Layer(), cpu.qkv(100, 33, batch=2))


def test_a_new_process_loads_an_exported_program(tmp_path):
    torch.export.save(export(strict=False), tmp_path / "layer.pt2")
    program = """
        import sys
        import tilewise.export, torch

        q = torch.ones(2, 9, 1, 64)
        print(tuple(torch.export.load(sys.argv[1]).module()(q, q, q).shape))
    """
    assert run_python(program, tmp_path / "layer.pt2") == "(2, 9, 1, 64)"


def test_the_first_call_of_a_process_may_be_compiled():
    program = """
        import tilewise, torch

        torch._dynamo.config.error_on_recompile = True
        compiled = torch.compile(tilewise.attention, backend="eager", fullgraph=True)
        q = torch.ones(2, 8, 1, 64)
        print(sum(compiled(q, q, q).mean().item() for _ in range(2)))
    """
    assert run_python(program) == "2.0"


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.parametrize("tracer", ["make_fx", "jit"])
def test_a_trace_does_not_freeze_the_result(tracer):
    if tracer == "jit" and not hasattr(torch.jit, "trace"):
        pytest.skip("this PyTorch has no torch.jit.trace")

    def run(q, k, v):
        return tilewise.attention(q, k, v, scale=q.shape[-1] ** -0.5)

    example, tensors = cpu.qkv(5, 7), cpu.qkv(5, 7)
    traced = torch.jit.trace(run, example) if tracer == "jit" else make_fx(run)(*example)
    oracle.Expectation(*tensors).check(traced(*tensors))


def test_meta_tensors_give_shapes():
    tensors = (x.to("meta") for x in cpu.qkv(5, 7, batch=2, heads=3, value_dim=9))
    out, lse = tilewise.attention(*tensors, return_lse=True)
    assert (out.shape, lse.shape, out.is_meta) == ((2, 5, 3, 9), (2, 3, 5), True)


@pytest.mark.parametrize("layout", ["batched", "heads_outermost", "packed"])
def test_opcheck(make, layout):
    if layout == "packed":
        offsets = make.offsets([2, 3]), make.offsets([5, 3])
        inputs = Inputs(*make.qkv(5, 8, batch=None, heads=2), *offsets)
    else:
        inputs = Inputs(*make.qkv(5, 8, batch=2, heads=2), bias=make.normal(5, 8))
    options = Options(True, heads_outermost=layout == "heads_outermost", deterministic=True)
    wanted = [tensor is not None and tensor.is_floating_point() for tensor in inputs]
    call = partial(_torch_operators.flatten, inputs, options)
    operators = torch.ops.tilewise
    out, lse, state = operators.attention(*call(True))
    d_out, d_lse = make.normal(*out.shape), make.normal(*lse.shape, dtype=lse.dtype)

    def with_gradients(tensors):
        return [
            x.detach().requires_grad_() if torch.is_tensor(x) and x.is_floating_point() else x
            for x in tensors
        ]

    for operator, arguments in [
        (operators.attention, with_gradients(call(True))),
        (operators.attention, call(False)),
        (operators.attention_backward, call(wanted, out, state, d_out, d_lse)),
        (operators.merge, [with_gradients((out, lse, d_out, d_lse))]),
        (operators.merge_backward, (out, lse, out, lse, d_out, d_lse)),
    ]:
        assert set(torch.library.opcheck(operator.default, tuple(arguments)).values()) == {
            "SUCCESS"
        }
