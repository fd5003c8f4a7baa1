"""flex_attention under torch.compile, torch.export and torch.func."""

import pytest
import torch
from torch.nn.attention.flex_attention import AuxRequest, and_masks, create_block_mask

import tilewise
from flex_variants import heads_first
from inputs import Maker
from tilewise._flex import autograd

cpu = Maker("cpu", torch.float32)


@pytest.fixture(autouse=True)
def _nothing_is_compiled_yet():
    torch.compiler.reset()


def layer(q, k, v, table, gain, block_mask=None):
    length = q.shape[2]

    def score_mod(score, b, h, q, k):
        capped = 5.0 * torch.tanh(score / 5.0).to(score.dtype) + (q - k) // 4 / length
        bias = table[h][k - q + length] + gain.exp() * table[h, q].clamp(min=0) ** 2
        return torch.where(gain < q, capped + bias, (gain - score) / gain - gain)

    request = AuxRequest(lse=True, max_scores=True)
    out, aux = tilewise.flex_attention(q * 2, k, v, score_mod, block_mask, return_aux=request)
    return out / 2, aux.lse, aux.max_scores


def tensors_of(length, make=cpu):
    captured = (make.normal(*shape, dtype=torch.float32) for shape in ((2, 2 * length), ()))
    return *heads_first(make, length, length, batch=3, heads=2), *captured


def window_blocks(length, device="cpu"):
    reach = torch.tensor([9, 150], device=device)
    mask_mod = and_masks(lambda b, h, q, k: q >= k, lambda b, h, q, k: q - k <= reach[h])
    return create_block_mask(mask_mod, None, 2, length, length, device)


def results_and_gradients(run, tensors, *rest):
    tensors = [tensor.detach().requires_grad_() for tensor in tensors]
    results = run(*tensors, *rest)
    return *results, *torch.autograd.grad(sum(x.square().sum() for x in results[:2]), tensors)


def assert_same_as_eager(traced, *call, eager=layer):
    torch.testing.assert_close(*(results_and_gradients(run, *call) for run in (traced, eager)))


def test_one_graph_serves_every_length():
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for length in (400, 530):
            assert_same_as_eager(compiled, tensors_of(length), window_blocks(length))


@pytest.mark.gpu
def test_inductor_compiles_it_on_a_gpu():
    tensors = tensors_of(300, Maker("cuda", torch.float32))
    compiled = torch.compile(layer, fullgraph=True)
    found, expected = (run(*tensors, window_blocks(300, "cuda")) for run in (compiled, layer))
    torch.testing.assert_close(found, expected)


def test_a_compiled_call_follows_the_numbers_that_a_function_captures():
    def capped(cap):
        return lambda score, b, h, q, k: cap * torch.tanh(score / cap)

    compiled = torch.compile(tilewise.flex_attention, backend="aot_eager", fullgraph=True)
    qkv = heads_first(cpu, 30, 30)
    for cap in (1.0, 2.5, 0.5):
        call = (qkv, capped(cap), None, None, False, True)
        assert_same_as_eager(compiled, *call, eager=tilewise.flex_attention)


def test_float8_inputs_compile():
    qkv = [x.to(torch.float8_e4m3fn) for x in heads_first(cpu, 30, 30)]
    compiled = torch.compile(tilewise.flex_attention, backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(*qkv), tilewise.scaled_dot_product_attention(*qkv))


def test_a_function_that_dynamo_cannot_follow_breaks_the_graph():
    def score_mod(score, b, h, q, k):
        torch._dynamo.graph_break()
        return 2.0 * torch.tanh(score / 2.0)

    def run(q, k, v):
        return tilewise.flex_attention(q * 2, k, v, score_mod, return_lse=True)

    frames = torch._dynamo.utils.counters["frames"]
    frames.clear()
    assert_same_as_eager(torch.compile(run, backend="aot_eager"), tensors_of(30)[:3], eager=run)
    assert frames["total"] <= 4  # `run` and flex_attention, each before and after the break


def test_an_untranslatable_operation_is_named_when_compiled_too():
    compiled = torch.compile(tilewise.flex_attention, backend="aot_eager")
    with pytest.raises(NotImplementedError, match="uses lgamma"):
        compiled(*heads_first(cpu, 9, 9), lambda score, *_: torch.lgamma(score))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_has_the_same_results_and_gradients(strict):
    if strict and torch.__version__ < "2.16":
        pytest.skip("an older Dynamo cannot name the operators that a strict export hands over")

    class Layer(torch.nn.Module):
        def forward(self, *tensors):
            return layer(*tensors)

    tensors = tensors_of(30)
    assert_same_as_eager(torch.export.export(Layer(), tensors, strict=strict).module(), tensors)


def test_vmap_and_grad_reach_captured_tensors():
    q, k, v, table, _ = tensors_of(30)
    gains = cpu.normal(3)

    def loss(gain):
        return layer(q, k, v, table, gain)[0].square().sum()

    leaves = [gain.clone().requires_grad_() for gain in gains]
    expected = torch.stack([torch.autograd.grad(loss(gain), gain)[0] for gain in leaves])
    torch.testing.assert_close(torch.vmap(torch.func.grad(loss))(gains), expected)


def test_the_operators_describe_their_results_truly():
    q, k, v = (x.requires_grad_() for x in cpu.qkv(20, 30, heads=2))
    settings = ("", "", [], [], None, 128, 128, True, False)
    torch.library.opcheck(autograd.operators.forward, (q, k, v, None, None, [], *settings))
