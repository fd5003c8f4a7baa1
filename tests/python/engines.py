"""Small random models for the engine, and what Transformers makes of them."""

import random

import torch
import transformers

VOCABULARY = 300
_SLIDING = {"use_sliding_window": True, "sliding_window": 9}
FAMILIES = {
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "llama": ("llama", {}),
    "llama3": (
        "llama",
        {
            "attention_bias": True,
            "rope_parameters": {
                "rope_type": "llama3",
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 32,
            },
        },
    ),
    "qwen2": ("qwen2", {**_SLIDING, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0}}),
    "mistral": ("mistral", {"sliding_window": 42}),
    "gemma2": (
        "gemma2",
        {
            "sliding_window": 9,
            "query_pre_attn_scalar": 24,
            "attn_logit_softcapping": 2.0,
            "final_logit_softcapping": 5.0,
        },
    ),
}


def small_model(family, **changes):
    kind, settings = FAMILIES.get(family, (family, {}))
    shape = {
        "vocab_size": VOCABULARY,
        "hidden_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "max_position_embeddings": 256,
        "initializer_range": 0.1,
        "tie_word_embeddings": False,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }
    if kind != "gpt2":
        shape |= {"num_attention_heads": 4, "num_key_value_heads": 2}
        shape |= {"head_dim": 64, "intermediate_size": 96}
    config = transformers.AutoConfig.for_model(kind, **shape | settings | changes)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for parameter in model.parameters():
        if parameter.ndim == 1:  # Norms and biases start out doing nothing.
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model.eval()


def tokens(count, seed=0):
    return random.Random(seed).choices(range(VOCABULARY), k=count)


def overlapping_prompts():
    """With a common opening that ends inside a page, a twin, and strangers."""
    opening = tokens(37)
    own = [opening + tokens(length, seed=length) for length in (1, 9, 22)]
    return [*own, own[1], tokens(1, seed=2), tokens(18, seed=3)]


def eager_greedy(model, prompt, count):
    ids = torch.tensor([prompt])
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False
    )
    return output[0, len(prompt) :].tolist()


def new_tokens(requests):
    return [sample.tokens for request in requests for sample in request.samples]


def steps_with_logits(engine):
    """Runs the engine dry. For each step that made tokens: their (request, index), and logits."""
    steps, logits, run = [], [], engine._runner.run

    def run_and_keep(*arguments):
        logits[:] = [run(*arguments)]
        return logits[0]

    engine._runner.run = run_and_keep
    while engine.statistics().running or engine.statistics().waiting:
        if updates := engine.step():
            places = [(each.request, len(each.request.samples[0].tokens) - 1) for each in updates]
            steps.append((places, logits[0].clone()))
    return steps


@torch.no_grad()
def eager_logits(model, requests):
    """For each request, the logits from which each of its new tokens was chosen."""
    result = {}
    for request in requests:
        ids = request.prompt_tokens + request.samples[0].tokens[:-1]
        logits = model(torch.tensor([ids], device=model.device)).logits
        result[request] = logits[0, len(request.prompt_tokens) - 1 :]
    return lambda places: torch.stack([result[request][index] for request, index in places])
