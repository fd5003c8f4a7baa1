"""Twelve families of models, with random weights: outputs, gradients and a count of the calls."""

import sys
from contextlib import nullcontext

import pytest
import torch

import oracle
import tilewise
from models import FLOAT32_AGREEMENT, with_attention
from small_models import ENCODER, LAYERS, LLAMA, SIZES, VOCABULARY, WINDOWED, batch, build
from tilewise import _core

WHISPER = {
    **{
        name: SIZES[name] for name in ("vocab_size", "pad_token_id", "bos_token_id", "eos_token_id")
    },
    **{f"{half}_layers": LAYERS for half in ("encoder", "decoder")},
    **{f"{half}_attention_heads": 2 for half in ("encoder", "decoder")},
    **{f"{half}_ffn_dim": 64 for half in ("encoder", "decoder")},
    "d_model": 128,
    "init_std": 0.1,
    "num_mel_bins": 8,
    "max_source_positions": 30,
    "decoder_start_token_id": 1,
}
# Each with its settings, if not the usual ones, and its attention layers.
FAMILIES = {
    "gpt2": (None, LAYERS),
    "bert": (None, LAYERS),
    "llama": (None, LAYERS),
    "mistral": (None, LAYERS),
    "gpt_neox": (ENCODER, LAYERS),
    "qwen2": (WINDOWED | {"use_sliding_window": True, "max_window_layers": 1}, LAYERS),
    "qwen3": (LLAMA, LAYERS),
    "gemma2": (None, LAYERS),
    "gpt_oss": (None, LAYERS),
    "t5": (None, 3 * LAYERS),
    "vit": (ENCODER | {"image_size": 20, "patch_size": 4, "num_labels": VOCABULARY}, LAYERS),
    "whisper": (WHISPER, 3 * LAYERS),
}
FALCONS = {
    "multi-query": SIZES,
    "grouped": SIZES
    | {"new_decoder_architecture": True, "num_kv_heads": 2, "num_attention_heads": 4},
    "alibi": SIZES | {"alibi": True, "multi_query": False, "parallel_attn": False},
}


def logits_and_gradients(model):
    """On a batch with padding at both ends. The gradients of all parameters are joined."""
    ids, mask = batch("right")
    mask[1] = mask[1].flip(0)
    noise = torch.Generator().manual_seed(2)
    inputs = {
        "input_ids": {"input_ids": ids, "attention_mask": mask},
        "pixel_values": {"pixel_values": torch.randn(3, 3, 20, 20, generator=noise)},
        "input_features": {"input_features": torch.randn(3, 8, 60, generator=noise)},
    }[model.main_input_name]
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids
    dtypes = {True: model.dtype, False: torch.int64}
    logits = model(
        **{name: x.to(model.device, dtypes[x.is_floating_point()]) for name, x in inputs.items()}
    ).logits.float()
    logits = logits if logits.ndim == 2 else logits[mask.bool()]
    targets = torch.arange(len(logits), device=model.device) % VOCABULARY
    # Scaled, as a gradient scaler keeps float16 from underflowing.
    (256 * torch.nn.functional.cross_entropy(logits, targets)).backward()
    gradients = [x.grad.flatten() for x in model.parameters() if x.grad is not None]
    return logits.detach(), torch.cat(gradients).float()


def assert_matches(model, device, layers, theirs="eager", ours="tilewise", switch=nullcontext):
    def run(implementation, dtype):
        return logits_and_gradients(with_attention(model, implementation, device, dtype))

    dtype = torch.float32 if device == "cpu" else torch.float16
    calls = _core.call_count()
    exact = run(theirs, torch.float32)
    with switch():
        results = run(ours, dtype)
    assert _core.call_count() == calls + 2 * layers
    allowed = [FLOAT32_AGREEMENT] * 2
    if dtype == torch.float16:
        errors = map(oracle.relative_error, run(theirs, dtype), exact)
        allowed = [oracle.allowed_error(dtype, error) for error in errors]
    for found, expected, bound in zip(results, exact, allowed, strict=True):
        assert oracle.relative_error(found, expected) <= bound


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_matches_eager_attention(device, name):
    if name == "gpt_oss" and device != "cpu":
        pytest.skip("in float16, rounding can send a token to other experts")
    settings, layers = FAMILIES[name]
    assert_matches(build(name, settings), device, layers)


@pytest.mark.parametrize("kind", FALCONS)
def test_falcon(device, kind):
    model = build("falcon", FALCONS[kind])
    # Older releases of Transformers give no other way, and their eager ALiBi differs from SDPA's.
    assert_matches(model, device, LAYERS, "sdpa", "sdpa", tilewise.patch_torch)
    if hasattr(sys.modules[type(model).__module__], "ALL_ATTENTION_FUNCTIONS"):
        assert_matches(model, device, LAYERS)
