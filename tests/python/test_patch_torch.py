"""`patch_torch`, on eager calls: which reach us, which do not, and that it can be undone."""

import copy
import io
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as sdpa

import oracle
import tilewise
from tilewise import _core


def calls_made_by(function, *arguments, **keywords):
    before = _core.call_count()
    function(*arguments, **keywords)
    return _core.call_count() - before


def small(*shape, **keywords):
    return torch.randn(3, *(shape or (2, 2, 9, 16)), **keywords).unbind()


@pytest.fixture
def patch():
    with tilewise.patch_torch() as patch:
        yield patch


@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"is_causal": True, "scale": 0.3},
        {"dropout_p": 0.5},
        {"attn_mask": torch.arange(34) % 3 > 0},
        {"attn_mask": torch.linspace(-2, 2, 34)},
    ],
    ids=str,
)
def test_a_function_imported_earlier_gives_our_results_and_gradients(make, keywords, patch):
    keywords = {n: x.to(make.device) if torch.is_tensor(x) else x for n, x in keywords.items()}
    tensors = [make.normal(2, *size, 64).requires_grad_() for size in ((4, 21), (2, 34), (2, 34))]
    results = []
    for function in (sdpa, tilewise.scaled_dot_product_attention):
        torch.manual_seed(1)
        out = function(*tensors, enable_gqa=True, **keywords)
        results.append((out, *torch.autograd.grad(out, tensors, out)))
    assert all(map(torch.equal, *results))
    assert (patch.taken, patch.declined) == (1, {})


def test_undoing_restores_everything():
    def settings():
        return (
            nn.functional.multi_head_attention_forward,
            torch.backends.mha.get_fastpath_enabled(),
            torch.compiler.config.cache_key_tag,
        )

    before = settings()
    patch = tilewise.patch_torch()
    assert calls_made_by(sdpa, *small()) == 1
    patch.undo()
    patch.undo()
    assert calls_made_by(sdpa, *small()) == 0
    assert patch.taken == 1
    assert settings() == before


def test_an_error_in_the_block_undoes_it():
    with pytest.raises(ZeroDivisionError), tilewise.patch_torch():
        _ = 1 / 0
    assert calls_made_by(sdpa, *small()) == 0


def test_patches_overlap_and_end_in_any_order():
    first = tilewise.patch_torch()
    sdpa(*small())
    second = tilewise.patch_torch()
    sdpa(*small())
    first.undo()
    assert calls_made_by(sdpa, *small()) == 1
    second.undo()
    assert calls_made_by(sdpa, *small()) == 0
    assert (first.taken, second.taken) == (2, 2)


def test_a_graph_outlives_the_patch():
    q, k, v = small(requires_grad=True)
    with tilewise.patch_torch():
        out = sdpa(q, k, v)
    assert calls_made_by(out.sum().backward) == 1


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_holds_without_gradients_and_in_other_threads(patch, mode):
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(mode()(lambda _: sdpa(*small())), range(20)))
    assert patch.taken == 20


def test_autocast(patch):
    tensors = small()
    with torch.autocast("cpu"):
        out = sdpa(*tensors)
    assert torch.equal(out, tilewise.scaled_dot_product_attention(*(x.bfloat16() for x in tensors)))


def test_a_causal_bias_object(patch):
    q, k, v = small()
    q, bias = q[:, :, :4], causal_lower_right(4, 9)
    expected = tilewise.scaled_dot_product_attention(q, k, v, bias)
    torch.testing.assert_close(sdpa(q, k, v, bias), expected)
    assert patch.taken == 1


def second_derivative(q, k, v):
    with sdpa_kernel(SDPBackend.MATH):
        (dq,) = torch.autograd.grad(sdpa(q.requires_grad_(), k, v).sum(), q, create_graph=True)
    return torch.autograd.grad(dq.square().sum(), q)[0]


def tangent(q, k, v):
    """A narrower V keeps PyTorch from its fused kernel, which has no forward mode either."""
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(sdpa(forward_ad.make_dual(q, k), k, v[..., :8])).tangent


def nested(*tensors):
    return sdpa(*(torch.nested.nested_tensor(list(x)) for x in tensors)).to_padded_tensor(0)


class Tagged(torch.Tensor):
    pass


@pytest.mark.filterwarnings("ignore:.*(nested tensors|torch.jit)")
@pytest.mark.parametrize(
    ("run", "reason"),
    [
        (lambda *qkv: sdpa(*(x.repeat(1, 1, 1, 33) for x in qkv)), "head dimension"),
        (lambda *qkv: sdpa(*(x.to("meta") for x in qkv)).shape, "device meta"),
        (lambda q, k, v: sdpa(q.as_subclass(Tagged), k, v), "Tagged"),
        (lambda q, k, v: torch.func.grad(lambda q: sdpa(q, k, v).sum())(q), "torch.func"),
        (tangent, "forward-mode"),
        (second_derivative, "MATH"),
        (nested, "nested"),
    ],
)
def test_a_declined_call_is_pytorchs_and_is_reported(run, reason):
    tensors = small()
    expected = run(*tensors)
    before = _core.call_count()
    with tilewise.patch_torch() as patch:
        torch.testing.assert_close(run(*tensors), expected, rtol=0, atol=0)
    assert _core.call_count() == before
    assert re.fullmatch(
        f"tilewise took 0 of 1 attention calls\n  1 declined: .*{reason}.*", str(patch)
    )


@pytest.mark.gpu
def test_float64_on_a_gpu_is_declined(patch):
    sdpa(*small(dtype=torch.float64, device="cuda"))
    assert patch.declined == {"torch.float64 is not supported on cuda": 1}


@pytest.mark.parametrize(
    "spoil", [lambda k: k[..., :8], lambda k: k.double(), lambda k: k[0, 0, 0], lambda k: k.int()]
)
def test_a_wrong_call_gets_pytorchs_error(spoil):
    q, k, v = small()
    with pytest.raises((RuntimeError, IndexError)) as expected:
        sdpa(q, spoil(k), v)
    with tilewise.patch_torch(), pytest.raises(expected.type) as found:
        sdpa(q, spoil(k), v)
    assert str(found.value) == str(expected.value)


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_multihead_attention(device, batch_first, training):
    module = nn.MultiheadAttention(64, 4, batch_first=batch_first, device=device).train(training)
    x = torch.randn(20, 20, 64, device=device)
    padding = torch.arange(20, device=device) > torch.randint(20, (20, 1), device=device)

    def run(module, x):
        with torch.set_grad_enabled(training):
            return module(x, x, x, key_padding_mask=padding, need_weights=False)[0]

    exact, standard = run(copy.deepcopy(module).double(), x.double()), run(module, x)
    with tilewise.patch_torch() as patch:
        oracle.assert_within_rule(run(module, x), exact, standard)
    assert (patch.taken, patch.declined) == (1, {})


def test_multihead_attention_that_returns_weights_is_reported(patch):
    x = torch.randn(5, 2, 16)
    assert nn.MultiheadAttention(16, 2)(x, x, x)[1].shape == (2, 5, 5)
    assert patch.taken == 0
    assert "pass need_weights=False" in str(patch)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_runs_on_us_and_saves_pytorchs_operator():
    x, saved = torch.randn(5, 2, 16), io.BytesIO()
    with tilewise.patch_torch() as patch:
        layer = torch.jit.script(nn.TransformerEncoderLayer(16, 2, 16, dropout=0.0))
        out = layer(x)
        torch.jit.save(layer, saved)
    assert patch.taken == 1
    saved.seek(0)
    before = _core.call_count()
    torch.testing.assert_close(torch.jit.load(saved)(x), out)
    assert _core.call_count() == before


TRAINING_SCRIPT = """
import torch
from torch import nn

torch.manual_seed(0)
layer = nn.TransformerEncoderLayer(64, 4, 64, dropout=0.0, batch_first=True)
model = nn.Sequential(nn.Embedding(10, 64), nn.TransformerEncoder(layer, 2), nn.Linear(64, 10))
model.to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
tokens = torch.randint(10, (8, 24), device=device)
targets = tokens.mode().values[:, None].expand(8, 24)
losses = []
for step in range(10):
    loss = nn.functional.cross_entropy(model(tokens).mT, targets)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
with torch.no_grad():
    logits = model.eval()(tokens)
"""


def test_an_unchanged_encoder_script_trains_through_us_with_one_line_added(device):
    theirs, ours = {"device": device}, {"device": device}
    exec(TRAINING_SCRIPT, theirs)
    script = "import tilewise; patch = tilewise.patch_torch()" + TRAINING_SCRIPT
    try:
        calls = calls_made_by(exec, script, ours)
    finally:
        ours["patch"].undo()
    layers, steps = 2, 10
    assert (ours["patch"].taken, ours["patch"].declined) == (layers * (steps + 1), {})
    assert calls == layers * (2 * steps + 1)
    assert ours["losses"] == pytest.approx(theirs["losses"], rel=1e-4)
    assert ours["losses"][-1] < 0.9 * ours["losses"][0]
    torch.testing.assert_close(ours["logits"], theirs["logits"], rtol=1e-4, atol=1e-4)
