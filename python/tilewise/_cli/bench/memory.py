"""How much memory is free, and how much a call takes."""

import ctypes
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from . import units

_CGROUPS = Path("/sys/fs/cgroup")


def _kernel_bytes(file: str, field: str) -> int:
    fields = dict(line.split(":", 1) for line in Path(file).read_text().splitlines())
    return int(fields[field].split()[0]) * 1024


def _cgroup_limits() -> Iterator[int]:
    """A container is killed at its own limit, which /proc/meminfo does not show."""
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        for folder in (group, *group.parents):
            for limit in ("memory.max", "memory.limit_in_bytes"):
                file = _CGROUPS / controllers / folder / limit
                if file.exists() and (text := file.read_text().strip()).isdigit():
                    yield int(text)


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    resident = _kernel_bytes("/proc/self/status", "VmRSS")
    available = _kernel_bytes("/proc/meminfo", "MemAvailable")
    headroom = min([available, *(limit - resident for limit in _cgroup_limits())])
    # Running out here kills a process instead of raising, so leave a margin.
    return max(int(0.8 * headroom), 0)


def require(needed: int, device: torch.device) -> None:
    if needed > (free := free_bytes(device)):
        raise MemoryError(f"needs {units.size(needed)}, and {units.size(free)} can be had")


def peak_bytes(call: Callable[[], object], device: torch.device) -> int | None:
    """The most that `call` adds to the memory in use, its result included; None if unknowable."""
    if device.type == "cuda":
        # Autograd's thread holds an earlier call's tensors until it has other work.
        torch.autograd.backward(torch.zeros((), device=device, requires_grad=True))
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    try:
        # Freed memory that is still resident would be reused unseen.
        ctypes.CDLL("libc.so.6").malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark, VmHWM.
    except OSError:
        return None
    before = _kernel_bytes("/proc/self/status", "VmRSS")
    result = call()
    peak = _kernel_bytes("/proc/self/status", "VmHWM")
    del result
    return max(peak - before, 0)
