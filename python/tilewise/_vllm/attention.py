"""One layer's attention, and its writes to vLLM's KV cache."""

from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.v1.attention.backend import AttentionImpl, AttentionLayer, AttentionType

import tilewise
from tilewise._vllm.batch import Batch

ENCODER_TYPES = (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)
FLOAT8_CACHES = ("fp8", "fp8_e4m3")


class TilewiseAttention(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        **unknown_options: object,
    ) -> None:
        if given := [name for name, value in unknown_options.items() if value is not None]:
            raise NotImplementedError(
                f"tilewise does not compute attention with {', '.join(given)}; "
                "choose another attention back end for this model"
            )
        self._is_encoder = attn_type in ENCODER_TYPES
        self._batch_invariant = bool(envs.VLLM_BATCH_INVARIANT)
        if self._is_encoder and self._batch_invariant:
            raise NotImplementedError(
                "tilewise is batch invariant only over a KV cache, which an encoder does not have; "
                "unset VLLM_BATCH_INVARIANT or choose another attention back end"
            )

        # vLLM and its models read these attributes.
        self.num_heads = num_heads
        self.num_kv_heads = num_kv_heads or num_heads
        self.head_size = head_size
        self.scale = float(scale)
        self.kv_cache_dtype = kv_cache_dtype
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        self.sinks = sinks

        self._softcap = logits_soft_cap or None
        # vLLM's size counts the query's own key. Only a bidirectional call sees the right side.
        self._window = None if sliding_window is None else (sliding_window - 1, sliding_window - 1)
        self._alibi_slopes = (
            None if alibi_slopes is None else torch.as_tensor(alibi_slopes, dtype=torch.float32)
        )

    def do_kv_cache_update(
        self,
        layer: AttentionLayer,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
    ) -> None:
        if self._is_encoder:
            return
        rows = len(slot_mapping)  # vLLM may pad the rows and not their slots
        tilewise.append_kv(
            key[:rows],
            value[:rows],
            *self._pages(kv_cache),
            slots=slot_mapping,
            **self._page_scales(layer),
        )

    def forward(
        self,
        layer: AttentionLayer,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Batch | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise NotImplementedError(
                "tilewise does not quantise attention's output; turn off vLLM's fuse_attn_quant"
            )
        batch = attn_metadata
        if batch is None:  # vLLM is measuring memory, and has no cache yet
            return output.zero_()

        rows = batch.rows
        options: dict[str, Any] = {
            "q_offsets": batch.q_offsets,
            "scale": self.scale,
            "window": self._window,
            "softcap": self._softcap,
            "alibi_slopes": self._alibi_slopes,
            "sinks": self.sinks,
        }
        if self._is_encoder:
            output[:rows] = tilewise.attention(
                query[:rows], key[:rows], value[:rows], k_offsets=batch.q_offsets, **options
            )
        else:
            k_pages, v_pages = self._pages(kv_cache)
            tilewise.paged_attention(
                query[:rows],
                k_pages,
                v_pages,
                batch.block_table,
                batch.key_lengths,
                causal=batch.causal,
                batch_invariant=self._batch_invariant,
                out=output[:rows],
                **options,
                **self._page_scales(layer),
            )
        return output

    def _pages(self, kv_cache: Tensor) -> tuple[Tensor, Tensor]:
        """Views of a cache of (pages, kv_heads, page_size, a key and then its value)."""
        if self.kv_cache_dtype in FLOAT8_CACHES:
            kv_cache = kv_cache.view(torch.float8_e4m3fn)  # vLLM allocates bytes
        pages = kv_cache.transpose(1, 2)
        return pages[..., : self.head_size], pages[..., self.head_size :]

    def _page_scales(self, layer: AttentionLayer) -> dict[str, Any]:
        if self.kv_cache_dtype not in FLOAT8_CACHES:
            return {}
        # A checkpoint has one scale for the layer, or one for each head.
        return {
            "k_scale": layer._k_scale.expand(self.num_kv_heads),
            "v_scale": layer._v_scale.expand(self.num_kv_heads),
        }
