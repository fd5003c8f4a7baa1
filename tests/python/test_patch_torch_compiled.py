"""`patch_torch` under torch.compile and torch.export."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as sdpa

import tilewise
from tilewise import _core


@pytest.fixture(autouse=True)
def _nothing_is_compiled_yet():
    torch.compiler.reset()


def counted(function, *arguments):
    before = _core.call_count()
    return function(*arguments), _core.call_count() - before


def causal(q, k, v):
    return sdpa(q, k, v, is_causal=True)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_compiled_layer_trains_through_us_at_any_length(device, backend):
    layer = nn.TransformerEncoderLayer(64, 4, 32, dropout=0.0, batch_first=True, device=device)
    compiled = torch.compile(layer, backend=backend, fullgraph=True, dynamic=True)

    def gradient(run, x):
        return torch.autograd.grad(run(x), x, x.cos())[0]

    inputs = [torch.randn(3, n, 64, device=device, requires_grad=True) for n in (7, 19)]
    expected = [gradient(layer, x) for x in inputs]
    with tilewise.patch_torch() as patch, torch._dynamo.config.patch(error_on_recompile=True):
        for x, theirs in zip(inputs, expected, strict=True):
            ours, calls = counted(gradient, compiled, x)
            assert calls == 2
            torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
    assert not patch.declined


def test_inductors_caches_follow_the_switch(device, tmp_path, monkeypatch):
    """The graph that Dynamo sees is the same each time. It is compiled in a thread of its own."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    compiled = torch.compile(causal, fullgraph=True)
    tensors = [torch.randn(2, 2, 16, 32, device=device) for _ in range(3)]

    def run():
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(counted, compiled, *tensors).result()

    for _ in range(2):
        theirs, calls = run()
        assert calls == 0
        with tilewise.patch_torch():
            ours, calls = run()
        assert calls == 1
        torch.testing.assert_close(ours, theirs)


def test_a_compiled_call_that_we_cannot_run_is_declined():
    tensors = torch.randn(3, 1, 1, 4, 520).unbind()
    with tilewise.patch_torch() as patch:
        out, calls = counted(torch.compile(causal, backend="aot_eager", fullgraph=True), *tensors)
    assert (calls, patch.taken) == (0, 0)
    assert "head dimension" in str(patch)
    torch.testing.assert_close(out, causal(*tensors))


def test_reporting_returned_weights_breaks_no_graph_and_compiles_once():
    module, x = nn.MultiheadAttention(16, 2), torch.randn(5, 2, 16)
    with tilewise.patch_torch() as patch, torch._dynamo.config.patch(error_on_recompile=True):
        compiled = torch.compile(lambda x: module(x, x, x), backend="aot_eager", fullgraph=True)
        compiled(x)
        assert "need_weights" in str(patch)
        torch.testing.assert_close(module(x, x, x), compiled(x))


def test_an_exported_program_keeps_pytorchs_operator():
    layer, x = nn.TransformerEncoderLayer(16, 2, 16, dropout=0.0), torch.randn(5, 2, 16)
    with tilewise.patch_torch():
        program = torch.export.export(layer, (x,)).module()
        assert counted(program, x)[1] == 1
    assert counted(program, x)[1] == 0
