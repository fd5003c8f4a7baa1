"""Measures the engine on the shape of Llama 3.1 8B, with random weights and tokens, in BF16.

job: 64 prompts of one 1,024-token prefix and 16 to 512 tokens of their own; 128 new tokens each.
profile: where the GPU's time goes in that job.
long: a request of 128K tokens, beside 32 short ones that are decoding.
transformers: the job, through Transformers' `generate`.
waste: empty slots on lengths from 100 to 2,000. It uses a tiny model, and needs no GPU.
"""

import argparse
import collections
import functools
import gc
import random
import re
import statistics
import sys
import time
import traceback
from collections.abc import Iterable
from typing import Any

import torch
import transformers

import tilewise
from tilewise._cli.bench import machine, units

LLAMA_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "rope_parameters": {
        "rope_type": "llama3",
        "rope_theta": 500000.0,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
TINY = {
    "vocab_size": 1000,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}
KINDS_OF_KERNEL = {
    "attention and append": "tilewise",
    "matrix products": "nvjet|gemm|gemv|cutlass|xmma|cublas",
    "the rest": "",
}


def random_model(shape: dict[str, Any], device: torch.device, dtype: torch.dtype) -> Any:
    config = transformers.LlamaConfig(**shape, max_position_embeddings=2**17, eos_token_id=None)
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def random_tokens(count: int) -> list[int]:
    return random.choices(range(TINY["vocab_size"] - 1), k=count)


def timed_steps(engine: tilewise.Engine, requests: list[Any]) -> list[Any]:
    """The seconds and the updates of each step, until the requests have finished."""
    steps = []
    while not all(request.finished for request in requests):
        start = time.perf_counter()
        updates = engine.step()
        steps.append((time.perf_counter() - start, updates))
    return steps


def exclusive_seconds(launches: Iterable[tuple[int, int, str]]) -> dict[str, list[float]]:
    """From (start, end, name) in ns. Time that a kernel waits for an earlier one is not its own."""
    kernels, busy_until = collections.defaultdict(list), 0
    for start, end, name in sorted(launches):
        kernels[name].append(max(0, end - max(start, busy_until)) * 1e-9)
        busy_until = max(busy_until, end)
    return kernels


class Benchmark:
    def __init__(self, small: bool) -> None:
        self.small = small
        self.new_tokens, self.long_length = (4, 4096) if small else (128, 2**17)
        self.job_rate: float | None = None
        random.seed(0)
        prefix = random_tokens(1024)
        self.prompts = [
            prefix + random_tokens(random.randint(16, 512)) for _ in range(4 if small else 64)
        ]

    @functools.cached_property
    def model(self) -> Any:
        if self.small:
            return random_model(TINY, torch.device("cpu"), torch.float32)
        return random_model(LLAMA_8B, machine.named_device("cuda"), torch.bfloat16)

    def warm_engine(self) -> tilewise.Engine:
        """Its kernels are compiled, and its cache holds nothing that a measured prompt can use."""
        model, start = self.model, time.perf_counter()
        engine = tilewise.Engine(model)
        started = time.perf_counter()
        prefix = [model.config.vocab_size - 1, *random_tokens(1023)]
        own = (random_tokens(len(prompt) - 1024) for prompt in self.prompts)
        engine.generate([prefix + tokens for tokens in own], max_new_tokens=12)
        pool = engine.statistics()
        print(
            f"started in {units.duration(started - start)}, warmed up in "
            f"{units.duration(time.perf_counter() - started)}; pool of {pool.pages:,} pages, "
            f"{units.size(pool.pages * pool.page_bytes)}"
        )
        return engine

    def run_job(self, engine: tilewise.Engine) -> tuple[float, list[float], list[Any]]:
        start = time.perf_counter()
        requests = [engine.submit(each, max_new_tokens=self.new_tokens) for each in self.prompts]
        steps = [seconds for seconds, _ in timed_steps(engine, requests)]
        return time.perf_counter() - start, steps, requests

    def job(self) -> None:
        engine = self.warm_engine()
        before = engine.statistics()
        seconds, steps, requests = self.run_job(engine)
        after = engine.statistics()
        tokens = sum(len(request.samples[0].tokens) for request in requests)
        self.job_rate = tokens / seconds
        print(f"{tokens:,} new tokens in {units.duration(seconds)}: {self.job_rate:,.0f} tokens/s")
        reused = after.reused_tokens - before.reused_tokens
        print(f"prompt tokens: {sum(map(len, self.prompts)):,}, of which {reused:,} were reused")
        waits = sorted(request.seconds_to_first_token for request in requests)
        print(
            f"time to first token: median {units.duration(statistics.median(waits))}, "
            f"longest {units.duration(waits[-1])}"
        )
        print(f"{len(steps)} steps, median {units.duration(statistics.median(steps))}")
        print("the first ones, in ms:", *(f"{1e3 * each:.1f}" for each in steps[:16]))
        print(
            f"pages at the peak: {after.peak_pages:,}; contiguous: {after.peak_contiguous_pages:,}"
        )

    def profile(self) -> None:
        engine = self.warm_engine()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
            seconds, steps, _ = self.run_job(engine)
        kernels = exclusive_seconds(
            (event.start_ns(), event.start_ns() + event.duration_ns(), event.name())
            for event in profiler.profiler.kineto_results.events()
            if event.device_type() == torch.autograd.DeviceType.CUDA
        )
        kinds = dict.fromkeys(KINDS_OF_KERNEL, 0.0)
        for name, times in kernels.items():
            kind = next(kind for kind, words in KINDS_OF_KERNEL.items() if re.search(words, name))
            kinds[kind] += sum(times)
        kinds["GPU idle"] = idle = seconds - sum(kinds.values())
        print(f"{units.duration(seconds)} under the profiler")
        for kind, spent in kinds.items():
            print(f"{spent / seconds:6.1%}  {kind}")
        print(f"idle for each step, waiting for the host: {1e3 * idle / len(steps):.2f} ms")
        for name, times in sorted(kernels.items(), key=lambda item: -sum(item[1]))[:20]:
            mean = units.duration(statistics.fmean(times))
            print(f"{sum(times) / seconds:6.1%} {len(times):6} x {mean:>8}  {name[:110]}")

    def long(self) -> None:
        engine = self.warm_engine()
        short = [engine.submit(random_tokens(100), max_new_tokens=1000) for _ in range(32)]
        while not all(request.samples[0].tokens for request in short):
            engine.step()
        request = engine.submit(random_tokens(self.long_length - 32), max_new_tokens=32)
        steps = timed_steps(engine, [request])
        seconds = [each for each, _ in steps]
        served = min(sum(each.request is not request for each in updates) for _, updates in steps)
        print(
            f"{len(request.prompt_tokens):,} + {len(request.samples[0].tokens)} tokens in "
            f"{units.duration(sum(seconds))}; the first new one after "
            f"{units.duration(request.seconds_to_first_token)}"
        )
        print(
            f"at least {served} of the 32 short requests got a token in each of {len(steps)} steps"
        )
        print(f"longest step {units.duration(max(seconds))}; last {units.duration(seconds[-1])}")

    def transformers(self) -> None:
        width = max(map(len, self.prompts))
        padded = [[-1] * (width - len(prompt)) + prompt for prompt in self.prompts]
        ids = torch.tensor(padded, device=self.model.device)

        def generate(ids: torch.Tensor, count: int) -> list[list[int]]:
            inputs = {"input_ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long()}
            output = self.model.generate(**inputs, max_new_tokens=count, do_sample=False)
            return output[:, width:].tolist()

        generate(ids[:2], 2)
        start = time.perf_counter()
        tokens = sum(map(len, generate(ids, self.new_tokens)))
        seconds = time.perf_counter() - start
        print(
            f"{tokens:,} new tokens in {units.duration(seconds)}: {tokens / seconds:,.0f} tokens/s"
        )
        if self.job_rate:
            print(f"the engine is {self.job_rate * seconds / tokens:.1f} times as fast")

    def waste(self) -> None:
        pages, count, longest = (1024, 40, 2000) if self.small else (8192, 600, 2000)
        model = random_model(TINY, torch.device("cpu"), torch.float32)
        engine = tilewise.Engine(model, pages=pages, step_tokens=8192, max_sequences=count)
        for _ in range(count):
            length, new = random.randint(100, longest), random.randint(20, 80)
            engine.submit(random_tokens(length - new), max_new_tokens=new)
        states = []
        while engine.statistics().waiting:
            engine.step()
            states.append(engine.statistics())
        empty = [state.wasted_slots / (16 * state.used_pages) for state in states]
        print(f"empty slots: mean {statistics.fmean(empty):.2%}, most {max(empty):.2%}")
        running, reserved = (
            statistics.median(each.running for each in states),
            16 * pages // longest,
        )
        print(
            f"{16 * pages:,} slots hold a median of {running:.0f} requests, against {reserved} "
            f"that reserve {longest:,} each: {running / reserved:.2f} times as many"
        )


def main() -> int:
    parts = ("job", "profile", "long", "transformers", "waste")
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--small", action="store_true", help="try the script on the CPU")
    arguments = parser.parse_args()
    benchmark, status = Benchmark(arguments.small), 0
    print(*machine.describe(machine.default_device()).values(), sep=", ")
    for part in arguments.only:
        print(f"\n== {part}", flush=True)
        try:
            getattr(benchmark, part)()
        except Exception:
            traceback.print_exc()
            status = 1
        gc.collect()
        torch.cuda.empty_cache()
    return status


if __name__ == "__main__":
    sys.exit(main())
