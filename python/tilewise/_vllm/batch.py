"""What all layers need to know of one step's requests."""

from dataclasses import dataclass

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)
from vllm.v1.kv_cache_interface import KVCacheSpec


# vLLM's wrappers subclass this dataclass and add attributes, so it has no slots and is not frozen.
@dataclass
class Batch:
    rows: int
    q_offsets: Tensor
    key_lengths: Tensor
    block_table: Tensor
    causal: bool


class BatchBuilder(AttentionMetadataBuilder):
    # A batch holds vLLM's own buffers, and kernels read them when they run: any graph replays.
    _cudagraph_support = AttentionCGSupport.ALWAYS

    # vLLM declares this method abstract.
    def __init__(
        self,
        kv_cache_spec: KVCacheSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> Batch:
        step = common_attn_metadata
        if isinstance(step.causal, Tensor):
            raise NotImplementedError(
                "tilewise cannot mix causal and bidirectional requests in one batch; "
                "choose another attention back end for this model"
            )
        requests = step.num_reqs
        q_offsets = step.query_start_loc[: requests + 1]
        return Batch(
            # The count includes a graph's padding. A GPU skips those rows; the CPU refuses them.
            rows=int(q_offsets[-1]) if q_offsets.is_cpu else step.num_actual_tokens,
            q_offsets=q_offsets,
            key_lengths=step.seq_lens[:requests],
            block_table=step.block_table_tensor[:requests],
            causal=step.causal,
        )
