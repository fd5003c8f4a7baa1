"""Runs one Transformers model with eager attention and with ours."""

import copy

import torch

import oracle
import tilewise.transformers  # noqa: F401
from tilewise import _core

# Float32 logits differ by rounding in every layer; a wrong mask moves them a thousand times more.
FLOAT32_AGREEMENT = 2e-5


def with_attention(model, implementation, device, dtype):
    model = copy.deepcopy(model).to(device, dtype).eval()
    for module in model.modules():
        if hasattr(module, "config"):
            module.config._attn_implementation = implementation
    return model


@torch.no_grad()
def assert_matches_eager(model, device, run, calls, implementation="tilewise"):
    """`run(model)` gives logits, and must call our kernel `calls` times."""
    dtype = torch.float32 if device == "cpu" else torch.float16
    before = _core.call_count()
    exact = run(with_attention(model, "eager", device, torch.float32))
    assert _core.call_count() == before
    ours = run(with_attention(model, implementation, device, dtype))
    assert _core.call_count() == before + calls
    if dtype == torch.float32:
        assert oracle.relative_error(ours, exact) <= FLOAT32_AGREEMENT
    else:
        oracle.assert_within_rule(ours, exact, run(with_attention(model, "eager", device, dtype)))


def logits_of_real_tokens(input_ids, attention_mask):
    def run(model):
        ids, mask = input_ids.to(model.device), attention_mask.to(model.device)
        return model(input_ids=ids, attention_mask=mask).logits[mask.bool()]

    return run
