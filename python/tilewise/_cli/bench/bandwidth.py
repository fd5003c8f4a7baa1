"""How fast memory can be read, which is the ceiling for decode."""

import time
from collections.abc import Callable
from functools import partial

import torch

from . import memory, timing

# Far beyond any cache, and long enough to hide the cost of a call.
_BYTES = {"cpu": 2**30, "cuda": 2**32}
_ROW = 4096
_TRIES = 5


def _cpu_seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def read_bandwidth(device: torch.device) -> float:
    """In GB/s: the best of several reductions, since none is the fastest on every machine."""
    rows = min(_BYTES[device.type], memory.free_bytes(device) // 2) // (4 * _ROW)
    matrix = torch.ones(max(rows, 1), _ROW, dtype=torch.float32, device=device)
    flat, vector = matrix.view(-1), matrix[0].clone()
    reads: list[Callable[[], object]] = [
        flat.sum,
        flat.amax,
        partial(flat.dot, flat),
        partial(matrix.sum, 1),
        partial(matrix.mv, vector),
    ]
    seconds = partial(timing.gpu_seconds, repeats=5) if device.type == "cuda" else _cpu_seconds
    return matrix.nbytes / 1e9 / min(map(seconds, reads * _TRIES))
