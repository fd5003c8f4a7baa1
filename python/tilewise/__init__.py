"""Exact attention in linear memory, on NVIDIA GPUs and on CPUs."""

import typing as _typing

from tilewise import _nvrtc, flash_attn, layouts
from tilewise._api import attention, flex_attention, merge, scaled_dot_product_attention
from tilewise._core import PoolFullError, UnknownSequenceError, __version__
from tilewise._paged import append_kv, paged_attention
from tilewise._paged_cache import PagedKVCache
from tilewise._patch.handle import patch_torch

__all__ = [
    "PagedKVCache",
    "PoolFullError",
    "UnknownSequenceError",
    "__version__",
    "append_kv",
    "attention",
    "flash_attn",
    "flex_attention",
    "layouts",
    "merge",
    "paged_attention",
    "patch_torch",
    "scaled_dot_product_attention",
]

_nvrtc.register_wheel_folders()

# Engine needs PyTorch and Transformers, so it is imported on first use, and not by `import *`.
if _typing.TYPE_CHECKING:
    from tilewise._engine.engine import Engine as Engine
else:

    def __getattr__(name: str) -> object:
        if name != "Engine":
            raise AttributeError(f"module 'tilewise' has no attribute '{name}'")
        from tilewise._engine.engine import Engine

        return Engine
