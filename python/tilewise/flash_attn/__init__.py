"""flash-attn 2's functions, with its argument names, order and defaults."""

from tilewise.flash_attn._functions import flash_attn_func, flash_attn_varlen_func
from tilewise.flash_attn._install import install
from tilewise.flash_attn._kvcache import flash_attn_with_kvcache
from tilewise.flash_attn._stacked import (
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "install",
]

# The release whose interface this is. Libraries read it to choose how to call.
__version__ = "2.8.3"
