"""Transformers models with random weights, so that no network is needed, and inputs for them."""

from types import SimpleNamespace

import torch
import transformers

import tilewise.transformers  # noqa: F401

LAYERS, VOCABULARY, LENGTH = 2, 50, 24
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 2,
    "initializer_range": 0.1,  # large enough that attention is far from uniform
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
ENCODER = SIZES | {"intermediate_size": 64}
LLAMA = ENCODER | {"num_key_value_heads": 1, "head_dim": 64}
WINDOWED = LLAMA | {"sliding_window": 5}
DECODERS = {
    "gpt2": SIZES,
    "llama": LLAMA,
    "mistral": WINDOWED,
    "gemma2": WINDOWED | {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 32},
    "gpt_oss": WINDOWED | {"num_local_experts": 2, "num_experts_per_tok": 2},
}
ENCODERS = {
    "bert": ENCODER,
    "modernbert": ENCODER | {"local_attention": 6, "cls_token_id": 1, "sep_token_id": 2},
}
T5 = {"vocab_size": VOCABULARY, "d_model": 128, "d_ff": 64, "num_layers": LAYERS, "num_heads": 2}
KINDS = dict.fromkeys(ENCODERS, transformers.AutoModelForMaskedLM) | {
    "t5": transformers.AutoModelForSeq2SeqLM,
    "vit": transformers.AutoModelForImageClassification,
    "whisper": transformers.AutoModelForSpeechSeq2Seq,
}


def build(name, settings=None):
    torch.manual_seed(0)
    settings = settings or (DECODERS | ENCODERS | {"t5": T5})[name]
    config = transformers.AutoConfig.for_model(name, **settings)
    kind = KINDS.get(name, transformers.AutoModelForCausalLM)
    return kind.from_config(config, attn_implementation="eager", experts_implementation="eager")


def batch(padding):
    ids = torch.randint(3, VOCABULARY, (3, LENGTH), generator=torch.Generator().manual_seed(1))
    right = torch.arange(LENGTH) < torch.tensor([[LENGTH], [17], [3]])
    masks = {
        "none": torch.ones_like(right),
        "right": right,
        "left": right.flip(1),
        "gaps": right & (torch.arange(LENGTH) % 5 != 1),
    }
    return ids, masks[padding].long()


def generation(padding, prompt_length, steps, **settings):
    """Every run is led through the same tokens, so that its logits can be compared."""

    def run(model):
        ids, mask = (tensor[:, -prompt_length:].to(model.device) for tensor in batch(padding))
        result = model.generate(
            input_ids=ids,
            attention_mask=mask,
            max_new_tokens=steps,
            do_sample=False,
            prefix_allowed_tokens_fn=lambda row, tokens: [3 + (7 * len(tokens) + row) % 40],
            output_logits=True,
            return_dict_in_generate=True,
            disable_compile=True,
            **settings,
        )
        return torch.stack(result.logits)

    return run


def attend(q, k, v, mask=None, **options):
    forward = transformers.AttentionInterface()["tilewise"]
    tensors = (tensor.transpose(1, 2) for tensor in (q, k, v))
    return forward(SimpleNamespace(is_causal=True), *tensors, mask, **options)[0]
