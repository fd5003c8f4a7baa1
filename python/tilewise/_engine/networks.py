"""Runs a Transformers model's modules on a flat batch of tokens, and leaves the model as it is.

The loop over layers is ours, so that a norm is one kernel and rotary embedding is part of `append`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

#: (layer, q, k, v) to the attention's output, all of them (tokens, heads, dim).
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]

_FIXED_ROTARY_TYPES = ("default", "linear", "llama3", "yarn")


class LayerAttention(NamedTuple):
    scale: float
    #: How many earlier keys a query sees.
    window: int | None = None
    softcap: float | None = None


class Network:
    kv_heads: int
    head_dim: int
    attentions: list[LayerAttention]
    #: Cosines and sines, (positions, head_dim / 2).
    rotary: tuple[Tensor, Tensor] | None = None

    def __init__(self, model: Any) -> None:
        self.model = model
        self.device: torch.device = model.device
        self.dtype: torch.dtype = model.dtype
        self.max_length: int = model.config.max_position_embeddings
        self.vocabulary: int = model.get_input_embeddings().num_embeddings
        ends = model.generation_config.eos_token_id
        self.end_tokens: list[int] = [ends] if isinstance(ends, int) else list(ends or ())

    def hidden_states(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        raise NotImplementedError

    def logits(self, hidden: Tensor) -> Tensor:
        raise NotImplementedError

    def _heads(self, rows: Tensor) -> Tensor:
        return rows.view(rows.shape[0], -1, self.head_dim)


class _Gpt2(Network):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        config = model.config
        self.kv_heads, self.head_dim = config.n_head, config.n_embd // config.n_head
        scale = self.head_dim**-0.5 if config.scale_attn_weights else 1.0
        self.attentions = [
            LayerAttention(scale / (index + 1) if config.scale_attn_by_inverse_layer_idx else scale)
            for index in range(config.n_layer)
        ]

    def hidden_states(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        body = self.model.transformer
        hidden: Tensor = body.wte(tokens) + body.wpe(positions)
        for index, block in enumerate(body.h):
            q, k, v = map(self._heads, block.attn.c_attn(block.ln_1(hidden)).chunk(3, dim=1))
            hidden += block.attn.c_proj(attend(index, q, k, v).flatten(1))
            # Not mlp(), which has dropout if the model is being trained.
            hidden += block.mlp.c_proj(block.mlp.act(block.mlp.c_fc(block.ln_2(hidden))))
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.model.lm_head(self.model.transformer.ln_f(hidden))
        return logits


class _Llama(Network):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        attentions = [layer.self_attn for layer in model.model.layers]
        self.kv_heads, self.head_dim = model.config.num_key_value_heads, attentions[0].head_dim
        self.attentions = [
            LayerAttention(
                attention.scaling,
                None if (keys := self._window_keys(attention)) is None else keys - 1,
                getattr(attention, "attn_logit_softcapping", None),
            )
            for attention in attentions
        ]
        positions = torch.arange(self.max_length, device=self.device)[None]
        cos, sin = model.model.rotary_emb(positions.new_empty(0, dtype=self.dtype), positions)
        self.rotary = cos[0].chunk(2, dim=1)[0].contiguous(), sin[0].chunk(2, dim=1)[0].contiguous()

    def hidden_states(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        hidden = self._embed(tokens)
        for index, layer in enumerate(self.model.model.layers):
            attention, normed = layer.self_attn, self._norm(layer.input_layernorm, hidden)
            q, k = self._heads(attention.q_proj(normed)), self._heads(attention.k_proj(normed))
            if hasattr(attention, "q_norm"):
                q, k = self._norm(attention.q_norm, q), self._norm(attention.k_norm, k)
            attended = attend(index, q, k, self._heads(attention.v_proj(normed)))
            self._finish_layer(layer, hidden, attention.o_proj(attended.flatten(1)))
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.model.lm_head(self._norm(self.model.model.norm, hidden))
        return logits

    def _embed(self, tokens: Tensor) -> Tensor:
        embedded: Tensor = self.model.model.embed_tokens(tokens)
        return embedded

    def _window_keys(self, attention: Any) -> int | None:
        return getattr(attention, "sliding_window", None)

    def _norm(self, norm: Any, rows: Tensor) -> Tensor:
        return functional.rms_norm(rows, rows.shape[-1:], norm.weight, norm.variance_epsilon)

    def _finish_layer(self, layer: Any, hidden: Tensor, attended: Tensor) -> None:
        hidden += attended
        hidden += layer.mlp(self._norm(layer.post_attention_layernorm, hidden))


class _Mistral(_Llama):
    def _window_keys(self, attention: Any) -> int | None:
        return getattr(self.model.config, "sliding_window", None)


class _Gemma2(_Llama):
    def logits(self, hidden: Tensor) -> Tensor:
        logits, cap = super().logits(hidden), self.model.config.final_logit_softcapping
        return logits if cap is None else logits.div_(cap).tanh_().mul_(cap)

    def _embed(self, tokens: Tensor) -> Tensor:
        embedded = super()._embed(tokens)
        # Early releases of Transformers 5 scale in the model's forward, later ones in the module.
        if hasattr(self.model.model.embed_tokens, "embed_scale"):
            return embedded
        return embedded * torch.tensor(self.model.config.hidden_size**0.5, dtype=self.dtype)

    def _norm(self, norm: Any, rows: Tensor) -> Tensor:
        normed = functional.rms_norm(rows, rows.shape[-1:], eps=norm.eps)
        # The factor is 1 + weight, which 16 bits would round coarsely.
        return normed.addcmul_(normed, norm.weight)

    def _finish_layer(self, layer: Any, hidden: Tensor, attended: Tensor) -> None:
        hidden += self._norm(layer.post_attention_layernorm, attended)
        fed = layer.mlp(self._norm(layer.pre_feedforward_layernorm, hidden))
        hidden += self._norm(layer.post_feedforward_layernorm, fed)


_FAMILIES: dict[str, tuple[str, type[Network]]] = {
    "gpt2": ("GPT2LMHeadModel", _Gpt2),
    "llama": ("LlamaForCausalLM", _Llama),
    "qwen2": ("Qwen2ForCausalLM", _Llama),
    "qwen3": ("Qwen3ForCausalLM", _Llama),
    "mistral": ("MistralForCausalLM", _Mistral),
    "gemma2": ("Gemma2ForCausalLM", _Gemma2),
}


def check_config(config: Any) -> None:
    if config.model_type not in _FAMILIES:
        raise ValueError(
            f"the architecture is '{config.model_type}'; the engine runs {', '.join(_FAMILIES)}"
        )
    rotary_type = (getattr(config, "rope_parameters", None) or {}).get("rope_type", "default")
    if rotary_type not in _FIXED_ROTARY_TYPES:
        raise ValueError(
            f"the rotary type is '{rotary_type}'; the engine runs those that do not depend on "
            f"the batch: {', '.join(_FIXED_ROTARY_TYPES)}"
        )
    bidirectional = getattr(config, "use_bidirectional_attention", False)
    if bidirectional or not getattr(config, "is_causal", True):
        raise ValueError("the model's attention is bidirectional; the engine runs causal models")


def network_of(model: Any) -> Network:
    check_config(model.config)
    class_name, family = _FAMILIES[model.config.model_type]
    # A subclass or a model's own code may compute something else with the same modules.
    kind = type(model)
    if kind.__name__ != class_name or not kind.__module__.startswith("transformers.models."):
        raise ValueError(f"the model is a {kind.__name__}; it must be Transformers' {class_name}")
    devices = {str(parameter.device) for parameter in model.parameters()}
    if len(devices) > 1 or model.device.type not in ("cpu", "cuda"):
        raise ValueError(
            f"the model is on {', '.join(sorted(devices))}; it must be on the CPU or on one GPU"
        )
    return family(model)
