"""Exact attention in linear memory, on NVIDIA Hopper GPUs and on CPUs."""

from tilewise import _nvrtc, flash_attn
from tilewise._api import attention, merge, scaled_dot_product_attention
from tilewise._core import PoolFullError, UnknownSequenceError, __version__
from tilewise._paged import append_kv, paged_attention
from tilewise._paged_cache import PagedKVCache

__all__ = [
    "PagedKVCache",
    "PoolFullError",
    "UnknownSequenceError",
    "__version__",
    "append_kv",
    "attention",
    "flash_attn",
    "merge",
    "paged_attention",
    "scaled_dot_product_attention",
]

_nvrtc.register_wheel_folders()
