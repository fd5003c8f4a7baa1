"""Runs a pretrained language model on real text, with standard attention and with tilewise.

The text is this project's manual. In your own code, all it takes is `import tilewise.transformers`
and `attn_implementation="tilewise"`; the private imports here only count and measure.
"""

import argparse
import logging
import statistics
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from rich.console import Console
from rich.table import Column, Table

import tilewise.transformers  # noqa: F401
from tilewise._cli.bench import machine, memory, units
from tilewise._core import call_count

REPOSITORY = Path(__file__).resolve().parents[1]
PROMPT = "The fastest way to read a long book is"
NEW_TOKENS = 20
# Logits for every position would take more memory than attention does.
SCORED_TOKENS = 128


@dataclass(frozen=True)
class Budget:
    dtype: torch.dtype
    tokens: int
    repeats: int
    #: Rounding alone stays well under this relative difference in the logits.
    tolerance: float


BUDGETS = {
    "cpu": Budget(torch.float32, tokens=1536, repeats=1, tolerance=1e-3),
    "cuda": Budget(torch.float16, tokens=8192, repeats=5, tolerance=3e-2),
}


@dataclass(frozen=True)
class Reading:
    logits: torch.Tensor
    seconds: float
    peak_bytes: int | None
    kernel_calls: int


def read(model: Any, token_ids: torch.Tensor) -> Reading:
    logits: list[torch.Tensor] = []
    seconds: list[float] = []

    def forward() -> None:
        start = time.perf_counter()
        output = model(token_ids, use_cache=False, logits_to_keep=SCORED_TOKENS)
        output.logits[0, 0, 0].item()  # Waits for a GPU.
        seconds.append(time.perf_counter() - start)
        logits.append(output.logits[0])

    calls_before = call_count()
    peak_bytes = memory.peak_bytes(forward, token_ids.device)
    kernel_calls = call_count() - calls_before
    while len(seconds) < BUDGETS[token_ids.device.type].repeats:
        forward()
    return Reading(logits[0].float(), statistics.median(seconds), peak_bytes, kernel_calls)


def continue_prompt(model: Any, tokenizer: Any) -> str:
    prompt = tokenizer(PROMPT, return_tensors="pt").to(model.device)
    token_ids = model.generate(**prompt, max_new_tokens=NEW_TOKENS, do_sample=False)
    return " ".join(tokenizer.decode(token_ids[0], skip_special_tokens=True).split())


def comparison(standard: Reading, tiled: Reading) -> Table:
    headers = (Column(name, justify="right") for name in ("standard", "tilewise", ""))
    table = Table("", *headers, box=None, pad_edge=False)
    times = units.duration(standard.seconds), units.duration(tiled.seconds)
    table.add_row("time, whole model", *times, f"{standard.seconds / tiled.seconds:.1f}x the speed")
    if standard.peak_bytes and tiled.peak_bytes:
        peaks = units.size(standard.peak_bytes), units.size(tiled.peak_bytes)
        saved = 1 - tiled.peak_bytes / standard.peak_bytes
        table.add_row("peak memory beyond weights", *peaks, f"{saved:.0%} saved")
    table.add_row("calls to our kernel", str(standard.kernel_calls), str(tiled.kernel_calls))
    return table


def load(name: str, dtype: torch.dtype) -> tuple[Any, Any]:
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        return model, transformers.AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        sys.exit(f"Error: cannot load the model {name}: {str(error).splitlines()[0]}")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a causal language model: its name on Hugging Face, or a folder",
    )
    name = parser.parse_args().model
    transformers.logging.set_verbosity(logging.ERROR)
    console = Console(highlight=False, markup=False, emoji=False)
    device = machine.default_device()
    budget = BUDGETS[device.type]
    model, tokenizer = load(name, budget.dtype)
    model.to(device)

    pages = [*REPOSITORY.glob("README.md"), *sorted(REPOSITORY.glob("docs/*.md"))]
    text = "\n".join(page.read_text("utf-8") for page in pages)
    tokens = min(budget.tokens, model.config.max_position_embeddings)
    token_ids = tokenizer(text, return_tensors="pt").input_ids[:, :tokens].to(device)
    if token_ids.numel() == 0:
        sys.exit(f"Error: {name} has no tokenizer files")
    dtype_name = str(budget.dtype).removeprefix("torch.")
    console.print(f"{name} reads {token_ids.shape[1]:,} tokens of this project's manual")
    console.print(f"on {machine.describe(device)['device']}, in {dtype_name}.\n")

    readings, continuations = [], []
    for implementation in ("eager", "tilewise"):
        model.set_attn_implementation(implementation)
        with console.status(f"running with {implementation} attention", refresh_per_second=2):
            continuations.append(continue_prompt(model, tokenizer))  # Also warms the model up.
            readings.append(read(model, token_ids))
    standard, tiled = readings

    difference = float((tiled.logits - standard.logits).norm() / standard.logits.norm())
    same = int((tiled.logits.argmax(-1) == standard.logits.argmax(-1)).sum())
    console.print(comparison(standard, tiled))
    console.print(f"\nRelative difference of the logits: {difference:.1e}")
    console.print(f"Same next token at {same} of the last {len(tiled.logits)} positions.\n")
    for label, continuation in zip(("standard", "tilewise"), continuations, strict=True):
        console.print(f"{label}: {continuation}")
    if tiled.kernel_calls == 0:
        sys.exit(f"Error: {name} did not call the kernel; it has its own attention code")
    if not difference <= budget.tolerance:
        sys.exit(f"Error: the logits differ by more than {budget.tolerance:.0e}")


if __name__ == "__main__":
    main()
