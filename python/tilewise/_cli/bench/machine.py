"""Which device to measure on, and how to describe it in a report."""

import platform
import re
from pathlib import Path

import torch

import tilewise

from ... import _core
from ..errors import CommandError


def default_device() -> torch.device:
    """The first GPU that both PyTorch and tilewise can use, or else the CPU."""
    parts = [part for part in _core.components() if part.backend == "cuda"]
    gpus = [part.name for part in parts if part.name.startswith("cuda:") and part.available]
    libraries_load = all(part.available for part in parts if not part.name.startswith("cuda:"))
    return torch.device(gpus[0] if gpus and libraries_load and torch.cuda.is_available() else "cpu")


def named_device(name: str) -> torch.device:
    if name == "cpu":
        return torch.device(name)
    if not (match := re.fullmatch(r"cuda(?::([0-9]+))?", name)):
        raise CommandError(f"--device is '{name}'; expected cpu, cuda or cuda:N")
    index = int(match[1] or 0)
    if index >= (count := torch.cuda.device_count()):
        raise CommandError(f"this needs the GPU cuda:{index}, but PyTorch finds {count or 'none'}")
    return torch.device("cuda", index)


def describe(device: torch.device) -> dict[str, str]:
    versions = {"tilewise": tilewise.__version__, "PyTorch": str(torch.__version__)}
    if device.type == "cuda":
        return {
            "device": torch.cuda.get_device_name(device),
            **versions,
            "CUDA": str(torch.version.cuda),
            "cuDNN": str(torch.backends.cudnn.version()),  # type: ignore[no-untyped-call]
        }
    model = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    return {
        "device": model[1] if model else platform.machine(),
        "threads": str(torch.get_num_threads()),
        "instructions": ", ".join(part.name for part in _core.components() if part.selected),
        **versions,
    }
