"""Measures the host's time for each operation of a PagedKVCache, in pools of two sizes.

    python bench/cache_operations.py

Each pool is full of prompts that differ from their first token on. Half of them are live and half
cached, so every new page is evicted for. Pages are tiny, and no attention runs.
"""

import argparse
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

import tilewise

PAGE_SIZE = 16
PROMPT_TOKENS = 160
DECODE_LENGTH = 2048
DECODE_BATCHES = (64, 256)


def prompt(number: int) -> list[int]:
    return list(range(number, number + PROMPT_TOKENS))


class FullPool:
    def __init__(self, pages: int, device: str) -> None:
        self.cache = tilewise.PagedKVCache(1, 1, 8, pages=pages, dtype=torch.float16, device=device)
        self.prompts = pages * PAGE_SIZE // PROMPT_TOKENS
        self.seconds: dict[str, list[float]] = defaultdict(list)
        for number in range(self.prompts):
            sequence = self.computed(prompt(number))
            if number % 2:
                self.cache.free(sequence)
        # Groups of 16 share the first half of their tokens.
        self.decoding = []
        for first in range(0, max(DECODE_BATCHES), 16):
            parent = self.computed([-1 - first] * (DECODE_LENGTH // 2))
            self.decoding += [self.cache.fork(parent) for _ in range(16)]
        own = [[index] * (DECODE_LENGTH // 2) for index in range(len(self.decoding))]
        self.cache.append(self.decoding, own).commit()
        self.steps = [
            self.cache.fixed_step(size, 4 * DECODE_LENGTH, shared_prefixes=True)
            for size in DECODE_BATCHES
        ]

    def computed(self, tokens: list[int]) -> int:
        sequence = self.cache.add()
        self.cache.append([sequence], [tokens]).commit()
        return sequence

    def timed(self, name: str, operation: Callable[..., Any], *arguments: Any, **more: Any) -> Any:
        start = time.perf_counter()
        result = operation(*arguments, **more)
        self.seconds[name].append(time.perf_counter() - start)
        return result

    def serve_a_request(self, number: int) -> None:
        cache, live = self.cache, 2 * random.randrange(self.prompts // 2)
        sequence = self.timed("add, finding 100 tokens", cache.add, prompt(live)[:100])
        new = [list(range(-number - 64, -number))]
        step = self.timed("append 64, with a copy", cache.append, [sequence], new)
        self.timed("commit 64", step.commit)
        child = self.timed("fork", cache.fork, sequence)
        self.timed("truncate", cache.truncate, child, 130)
        self.timed("stats", cache.stats)
        cache.free(child)
        self.timed("free", cache.free, sequence)

    def decode(self) -> None:
        for size, step in zip(DECODE_BATCHES, self.steps, strict=True):
            batch = self.decoding[:size], [[7]] * size
            self.timed(f"new step of {size} decodes", self.cache.append, *batch).commit()
            self.timed(f"refill with {size} decodes", self.cache.append, *batch, step=step)
            self.timed(f"commit {size} decodes", step.commit)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--pages", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()

    pools = [FullPool(pages, arguments.device) for pages in arguments.pages]
    for turn in range(arguments.rounds):
        for pool in pools:
            for request in range(20):
                pool.serve_a_request(20 * turn + request)
            pool.decode()
    print(f"{'median µs, with pages:':26}", *(f"{pages:>10,}" for pages in arguments.pages))
    for name in pools[0].seconds:
        medians = (statistics.median(pool.seconds[name]) for pool in pools)
        print(f"{name:26}", *(f"{1e6 * median:10.1f}" for median in medians))


if __name__ == "__main__":
    main()
