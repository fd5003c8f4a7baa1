"""Where to run when the caller does not say."""

import torch

from tilewise import _core


def default_device() -> torch.device:
    """The first GPU that both PyTorch and tilewise can use, or else the CPU."""
    parts = [part for part in _core.components() if part.backend == "cuda"]
    gpus = [part.name for part in parts if part.name.startswith("cuda:") and part.available]
    libraries_load = all(part.available for part in parts if not part.name.startswith("cuda:"))
    return torch.device(gpus[0] if gpus and libraries_load and torch.cuda.is_available() else "cpu")
