"""Training small models with random weights through Transformers."""

import pytest
import torch

import oracle
from models import FLOAT32_AGREEMENT, with_attention
from small_models import DECODERS, ENCODERS, LAYERS, SIZES, batch, build
from tilewise import _core
from tilewise.transformers._mask import CompactMask


def parameter_gradients(model, loss_of):
    model.zero_grad()
    (loss_of(model) * 256).backward()  # as a gradient scaler keeps float16 from underflowing
    return {name: x.grad.float() for name, x in model.named_parameters() if x.grad is not None}


def joined(gradients):
    return torch.cat([gradient.flatten() for gradient in gradients.values()])


def loss_on_real_tokens(padding, **settings):
    def loss_of(model):
        ids, mask = (tensor.to(model.device) for tensor in batch(padding))
        logits = model(input_ids=ids, attention_mask=mask, **settings).logits
        return torch.nn.functional.cross_entropy(
            logits[mask.bool()].float(), ids.roll(1, 1)[mask.bool()]
        )

    return loss_of


def assert_gradients_match_eager(model, device, loss_of, layers, also_alone=None):
    """Compares all gradients together, and by themselves those with `also_alone` in their name."""
    dtype = torch.float32 if device == "cpu" else torch.float16
    exact = parameter_gradients(with_attention(model, "eager", device, torch.float32), loss_of)
    calls = _core.call_count()
    ours = parameter_gradients(with_attention(model, "tilewise", device, dtype), loss_of)
    assert _core.call_count() == calls + 2 * layers
    assert ours.keys() == exact.keys()
    if dtype == torch.float16:
        eager = parameter_gradients(with_attention(model, "eager", device, dtype), loss_of)
        allowed = oracle.allowed_error(dtype, oracle.relative_error(joined(eager), joined(exact)))
        assert oracle.relative_error(joined(ours), joined(exact)) <= allowed
        return
    assert oracle.relative_error(joined(ours), joined(exact)) <= FLOAT32_AGREEMENT
    if also_alone:
        names = [name for name in exact if also_alone in name]
        assert names
        for name in names:
            assert oracle.relative_error(ours[name], exact[name]) <= FLOAT32_AGREEMENT, name


@pytest.mark.parametrize("padding", ["right", "left"])
@pytest.mark.parametrize("name", [name for name in DECODERS if name != "gpt_oss"])
def test_decoders(device, name, padding):
    assert_gradients_match_eager(build(name), device, loss_on_real_tokens(padding), LAYERS)


def test_sinks_learn():
    """On the CPU only: in float16, rounding can send a token to other experts."""
    loss_of = loss_on_real_tokens("left")
    assert_gradients_match_eager(build("gpt_oss"), "cpu", loss_of, LAYERS, also_alone="sinks")


@pytest.mark.parametrize("name", ENCODERS)
def test_encoders(device, name):
    model = build(name)
    assert_gradients_match_eager(model, device, loss_on_real_tokens("right"), LAYERS)


def test_a_position_bias_learns(device):
    model = build("t5")
    loss_of = loss_on_real_tokens("right", decoder_input_ids=batch("none")[0].to(device))
    assert_gradients_match_eager(model, device, loss_of, 3 * LAYERS, "relative_attention_bias")


def test_attention_dropout_survives_gradient_checkpointing():
    model = build("gpt2", SIZES | {"attn_pdrop": 0.3, "embd_pdrop": 0.0, "resid_pdrop": 0.0})
    model = with_attention(model, "tilewise", "cpu", torch.float32)

    def run(seed):
        torch.manual_seed(seed)
        return joined(parameter_gradients(model, loss_on_real_tokens("right", use_cache=False)))

    assert torch.equal(run(1), run(2))
    model.train()
    plain = run(1)
    assert oracle.relative_error(run(2), plain) > 0.01
    model.gradient_checkpointing_enable()
    calls = _core.call_count()
    assert oracle.relative_error(run(1), plain) <= FLOAT32_AGREEMENT
    assert _core.call_count() == calls + 3 * LAYERS


def test_packing_survives_reentrant_checkpointing(monkeypatch):
    model = build("gpt2", SIZES | {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0})
    model = with_attention(model, "tilewise", "cpu", torch.float32).train()
    ids, positions = batch("none")[0][:2, :8], torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4]] * 2)

    def loss_of(model):
        return model(ids, position_ids=positions, labels=ids, use_cache=False).loss

    plain = joined(parameter_gradients(model, loss_of))
    model.gradient_checkpointing_enable({"use_reentrant": True})
    monkeypatch.delattr(CompactMask, "materialise")
    again = joined(parameter_gradients(model, loss_of))
    assert oracle.relative_error(again, plain) <= FLOAT32_AGREEMENT
