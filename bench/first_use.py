"""Measures what a call costs on the host: its first in a process, and every later one.

    python bench/first_use.py

Each first call is timed in a new process, with CUDA initialised and the tensors ready.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import torch
from torch.nn.functional import scaled_dot_product_attention

import tilewise
from tilewise._cli.bench import machine, units
from tilewise._cli.errors import CommandError
from tilewise._cli.options import positive_integers
from tilewise.flash_attn import flash_attn_func

COMPILE_TARGET_SECONDS = 5.0
CACHED_TARGET_SECONDS = 0.050
EAGER_CALLS = 200
EAGER_ROUNDS = 15


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def operands(device: torch.device, *shape: int) -> tuple[torch.Tensor, ...]:
    return torch.randn(3, *shape, dtype=torch.bfloat16, device=device).unbind()


def built_in(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> None:
    tilewise.attention(q, k, v, causal=True)


def new_variant(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> None:
    heads_first = (x.transpose(1, 2) for x in (q, k, v))
    tilewise.flex_attention(*heads_first, lambda s, b, h, i, j: s.tanh() - 0.01 * (i - j).abs())


FIRST_CALLS = [
    ("with an empty cache", built_in, COMPILE_TARGET_SECONDS),
    ("from the cache", built_in, CACHED_TARGET_SECONDS),
    ("of a new variant", new_variant, COMPILE_TARGET_SECONDS),
]


def first_call_seconds(
    call: Callable[..., None], device: torch.device, dim: int, cache: str
) -> float:
    os.environ["TILEWISE_CACHE_DIR"] = cache
    q, k, v = operands(device, 1, 1024, 4, dim)
    wait_for(device)
    start = time.perf_counter()
    call(q, k, v)
    wait_for(device)
    return time.perf_counter() - start


def in_new_process(*arguments: object) -> float:
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(first_call_seconds, *arguments).result()


def eager_seconds(device: torch.device) -> dict[str, float]:
    q, k, v = operands(device, 1, 16, 2, 64)
    heads_first = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    calls: dict[str, Callable[[], object]] = {
        "tilewise.attention": lambda: tilewise.attention(q, k, v),
        "flash_attn_func": lambda: flash_attn_func(q, k, v),
        "PyTorch's SDPA": lambda: scaled_dot_product_attention(*heads_first),
    }
    rounds: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(1 + EAGER_ROUNDS):
        for name, call in calls.items():
            wait_for(device)
            start = time.perf_counter()
            for _ in range(EAGER_CALLS):
                call()
            rounds[name].append((time.perf_counter() - start) / EAGER_CALLS)
    return {name: statistics.median(seconds[1:]) for name, seconds in rounds.items()}


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--dim", default="128", help="head dimensions, separated by commas")
    arguments = parser.parse_args()
    device = machine.named_device(arguments.device)
    missed = False
    for dim in positive_integers("--dim", arguments.dim):
        with tempfile.TemporaryDirectory() as cache:
            for name, call, target in FIRST_CALLS:
                seconds = in_new_process(call, device, dim, cache)
                missed |= seconds > target
                print(
                    f"first call, d{dim}, {name}: {units.duration(seconds)} "
                    f"({'over' if seconds > target else 'within'} {units.duration(target)})",
                    flush=True,
                )
    for name, seconds in eager_seconds(device).items():
        print(f"eager call on a tiny input, {name}: {units.duration(seconds)}")
    return int(missed)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except CommandError as error:
        sys.exit(f"Error: {error}")
