"""Real weights. The models are downloaded on first use."""

import pytest
import torch
import transformers

import oracle
import tilewise.transformers  # noqa: F401
from models import FLOAT32_AGREEMENT
from tilewise import _core

pytestmark = pytest.mark.pretrained

TEXTS = [
    "The tide went out so far that the children walked to the island and back before noon.",
    "Water boils at a lower temperature on a mountain because",
    "Good morning",
]
# Each with its class, and the attention layers that run once and on every step of `generate`.
MODELS = {
    "openai-community/gpt2": (transformers.AutoModelForCausalLM, 0, 12),
    "HuggingFaceTB/SmolLM2-135M-Instruct": (transformers.AutoModelForCausalLM, 0, 30),
    "EleutherAI/pythia-70m": (transformers.AutoModelForCausalLM, 0, 6),
    "google-t5/t5-small": (transformers.AutoModelForSeq2SeqLM, 6, 12),
    "openai/whisper-tiny": (transformers.AutoModelForSpeechSeq2Seq, 4, 8),
    "google-bert/bert-base-uncased": (transformers.AutoModelForMaskedLM, 12, 0),
    "google/vit-base-patch16-224": (transformers.AutoModelForImageClassification, 12, 0),
}
STEPS = 4


def inputs_for(model, sides):
    if model.main_input_name == "pixel_values":
        return {"pixel_values": torch.randn(1, 3, 14, 14).repeat_interleave(16, 2).tile(16)}
    if model.main_input_name == "input_features":
        seconds = torch.arange(32000) / 16000
        extract = transformers.AutoFeatureExtractor.from_pretrained(model.name_or_path)
        chirp = torch.sin(2000 * seconds**2).numpy()
        return dict(extract(chirp, sampling_rate=16000, return_tensors="pt"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.name_or_path)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    settings = {"padding": "max_length", "max_length": 24, "return_tensors": "pt"}
    rows = [
        tokenizer(x, padding_side=side, **settings) for x, side in zip(TEXTS, sides, strict=True)
    ]
    return {
        name: torch.cat([row[name] for row in rows]) for name in ("input_ids", "attention_mask")
    }


def logits_and_gradients(model, inputs):
    inputs = {name: x.to(model.dtype) if x.is_floating_point() else x for name, x in inputs.items()}
    if model.config.is_encoder_decoder:
        start = torch.tensor([model.config.decoder_start_token_id, 100, 200, 300, 400])
        rows = len(inputs[model.main_input_name])
        logits = model(**inputs, decoder_input_ids=start.expand(rows, -1)).logits.flatten(0, 1)
    else:
        logits = model(**inputs).logits
        logits = logits[inputs["attention_mask"].bool()] if "attention_mask" in inputs else logits
    loss = torch.nn.functional.cross_entropy(logits, torch.arange(len(logits)) + 100)
    learned = [x for x in model.parameters() if x.requires_grad]
    return logits.detach(), torch.autograd.grad(loss, learned)


def joint_error(found, exact):
    norms = torch.tensor([[(x - y).norm(), y.norm()] for x, y in zip(found, exact, strict=True)])
    return (norms[:, 0].norm() / norms[:, 1].norm()).item()


@pytest.mark.parametrize("name", MODELS)
def test_logits_gradients_and_greedy_text(name):
    kind, once, each_step = MODELS[name]
    ours, eager, exact = (
        kind.from_pretrained(name, attn_implementation=implementation, dtype=dtype)
        # Eager attention rounds its scores to float32 even in a float64 model.
        for implementation, dtype in (
            ("tilewise", torch.float32),
            ("eager", torch.float32),
            ("sdpa", torch.float64),
        )
    )
    inputs = inputs_for(ours, ["right", "left", "right"])
    calls = _core.call_count()
    exact_logits, exact_gradients = logits_and_gradients(exact, inputs)
    eager_error = joint_error(logits_and_gradients(eager, inputs)[1], exact_gradients)
    logits, gradients = logits_and_gradients(ours, inputs)
    assert _core.call_count() == calls + 2 * (once + each_step)
    assert oracle.relative_error(logits, exact_logits) <= FLOAT32_AGREEMENT
    allowed = oracle.allowed_error(torch.float32, eager_error)
    assert joint_error(gradients, exact_gradients) <= allowed
    if not each_step:
        return

    settings = inputs_for(ours, ["left"] * 3) | {"max_new_tokens": STEPS, "min_new_tokens": STEPS}
    if "whisper" in name:
        settings["language"] = "en"  # or it takes a further pass to guess one
    expected = eager.generate(**settings)
    for cache in ("dynamic", "static"):
        calls = _core.call_count()
        assert torch.equal(ours.generate(**settings, cache_implementation=cache), expected)
        assert _core.call_count() == calls + once + STEPS * each_step
