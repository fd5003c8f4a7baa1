"""Exact attention in linear memory, on NVIDIA Hopper GPUs and on CPUs."""

from tilewise import _nvrtc
from tilewise._attention import attention, merge
from tilewise._core import __version__

__all__ = ["__version__", "attention", "merge"]

_nvrtc.register_wheel_folders()
