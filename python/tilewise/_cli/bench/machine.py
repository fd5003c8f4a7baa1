"""Which device to measure on, and how to describe it in a report."""

import platform
import re
from pathlib import Path

import torch

import tilewise

from ... import _core
from ..._devices import default_device as default_device
from ..errors import CommandError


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
