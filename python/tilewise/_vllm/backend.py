"""Tells vLLM what the back end can do. vLLM refuses whatever is not claimed here."""

from typing import ClassVar

import torch
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backend import AttentionBackend, AttentionType, MultipleOf

from tilewise._core import WIDEST_HEAD
from tilewise._vllm.attention import ENCODER_TYPES, FLOAT8_CACHES, TilewiseAttention
from tilewise._vllm.batch import BatchBuilder
from tilewise._vllm.plugin import NAME

_SIXTEEN_BIT_CACHES = {"float16": torch.float16, "bfloat16": torch.bfloat16}


class TilewiseBackend(AttentionBackend):
    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = ["auto", *_SIXTEEN_BIT_CACHES, *FLOAT8_CACHES]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return NAME

    @staticmethod
    def get_impl_cls() -> type[TilewiseAttention]:
        return TilewiseAttention

    @staticmethod
    def get_builder_cls() -> type[BatchBuilder]:
        return BatchBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: object = None) -> list[MultipleOf]:
        # Any size works, but vLLM derives sizes from this one, and odd ones lose Hopper's TMA.
        return [MultipleOf(16)]

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= WIDEST_HEAD

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return head_size_v <= WIDEST_HEAD

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in (AttentionType.DECODER, AttentionType.ENCODER_DECODER, *ENCODER_TYPES)

    @classmethod
    def supports_compute_capability(cls, capability: DeviceCapability | None) -> bool:
        return capability is None or capability.major >= 8

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: str | None, *others: object
    ) -> str | None:
        """Returns the reason for a refusal, or None."""
        if not (current_platform.is_cuda() or current_platform.is_cpu()):
            return f"tilewise runs on NVIDIA GPUs and CPUs, not on {current_platform.device_name}"
        if _SIXTEEN_BIT_CACHES.get(kv_cache_dtype or "auto", dtype) != dtype:
            return f"a {kv_cache_dtype} cache needs a model of that type, not {dtype}"
        if (
            kv_cache_dtype in FLOAT8_CACHES
            and dtype == torch.float32
            and current_platform.is_cuda()
        ):
            return "on a GPU, an FP8 cache needs a float16 or bfloat16 model, not float32"
        return None
