"""Real weights on real text. The models are downloaded on first use."""

import pytest
import torch
import transformers

from models import assert_matches_eager, logits_of_real_tokens, with_attention
from tilewise import _core

pytestmark = pytest.mark.pretrained

TEXTS = [
    "The tide went out so far that the children walked to the island and back before noon, "
    "carrying buckets of shells and a crab that nobody wanted to hold.",
    "Water boils at a lower temperature on a mountain because",
    "Good morning",
]
MODELS = {
    "openai-community/gpt2": transformers.AutoModelForCausalLM,
    "google-bert/bert-base-uncased": transformers.AutoModelForMaskedLM,
    "HuggingFaceTB/SmolLM2-135M-Instruct": transformers.AutoModelForCausalLM,
}


@pytest.fixture(scope="module", params=MODELS)
def pretrained(request):
    name = request.param
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = MODELS[name].from_pretrained(name, attn_implementation="tilewise", dtype=torch.float32)
    return model, tokenizer


@pytest.mark.parametrize("side", ["left", "right"])
def test_logits_on_a_padded_batch(pretrained, side):
    model, tokenizer = pretrained
    batch = tokenizer(TEXTS, padding=True, padding_side=side, return_tensors="pt")
    run = logits_of_real_tokens(batch.input_ids, batch.attention_mask)
    assert_matches_eager(model, "cpu", run, model.config.num_hidden_layers)


@pytest.mark.parametrize(
    "pretrained", [name for name in MODELS if "bert" not in name], indirect=True
)
def test_greedy_generation(pretrained):
    model, tokenizer = pretrained
    batch = tokenizer(TEXTS, padding=True, padding_side="left", return_tensors="pt")
    settings = {"max_new_tokens": 8, "min_new_tokens": 8, "pad_token_id": tokenizer.pad_token_id}
    expected = with_attention(model, "eager", "cpu", torch.float32).generate(**batch, **settings)
    calls = _core.call_count()
    assert torch.equal(model.generate(**batch, **settings), expected)
    assert _core.call_count() == calls + 8 * model.config.num_hidden_layers
