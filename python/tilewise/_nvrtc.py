"""Tells the native module where pip's NVIDIA wheels keep the run-time compiler."""

import os
import sys
from pathlib import Path

from tilewise import _core

_WHEEL_FOLDERS = ("nvidia/cu13/lib", "nvidia/cuda_nvrtc/lib")  # CUDA 13, CUDA 12


def register_wheel_folders() -> None:
    for root in sys.path:
        for wheel_folder in _WHEEL_FOLDERS:
            folder = Path(root, wheel_folder)
            # A relative entry follows the working directory: no place to load a library from.
            if folder.is_absolute() and os.path.isdir(folder):  # noqa: PTH112 (never raises)
                _core.add_nvrtc_folder(folder)
