"""Whole training steps in BF16 with AdamW, on random weights and tokens, with dropout 0.1."""

import gc
import math
import statistics
import time
from typing import Any

import torch
import transformers

import tilewise.transformers  # noqa: F401
from tilewise._cli.bench import units
from tilewise._cli.errors import CommandError
from tilewise._core import call_count

# Eager is first: running out of memory empties the allocator's cache, which warming up fills.
IMPLEMENTATIONS = ("eager", "sdpa", "tilewise")
ROUNDS = 5
STEPS_A_ROUND = 2

#: The class, its configuration, and each (batch, length) to train with.
MODELS: dict[str, tuple[Any, Any, list[tuple[int, int]]]] = {
    "GPT-2 medium": (
        transformers.AutoModelForCausalLM,
        transformers.GPT2Config(
            n_layer=24, n_head=16, n_embd=1024, n_positions=4096, use_cache=False
        ),
        [(8, 1024), (2, 4096)],
    ),
    "BERT-large": (
        transformers.AutoModelForMaskedLM,
        transformers.BertConfig(
            num_hidden_layers=24, num_attention_heads=16, hidden_size=1024, intermediate_size=4096
        ),
        [(32, 512)],
    ),
}


def run(device: torch.device, record: dict[str, Any]) -> None:
    record["environment"]["Transformers"] = transformers.__version__
    record["jobs"] = []
    for name, (model_class, config, shapes) in MODELS.items():
        torch.manual_seed(0)
        with device:
            model = model_class.from_config(config, dtype=torch.bfloat16).train()
        optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
        for batch, length in shapes:
            token_ids = torch.randint(config.vocab_size, (batch, length), device=device)
            rows = _take_turns(model, optimizer, token_ids)
            record["jobs"].append({"model": name, "batch": batch, "length": length, **rows})
            _print(f"{name}, {batch} x {length} tokens", rows)
        del model, optimizer
        _release_memory()


def _release_memory() -> None:
    """Loading a kernel or a cuDNN plan needs memory that PyTorch's cache does not hold."""
    gc.collect()
    torch.cuda.empty_cache()


def _take_turns(
    model: Any, optimizer: torch.optim.Optimizer, token_ids: torch.Tensor
) -> dict[str, dict[str, Any]]:
    turns: dict[str, list[dict[str, Any]]] = {name: [] for name in IMPLEMENTATIONS}
    for _ in range(1 + ROUNDS):
        for name in list(turns):
            try:
                turns[name].append(_turn(name, model, optimizer, token_ids))
            except torch.OutOfMemoryError:
                del turns[name]
            if name not in turns:  # Only now has the exception let go of the step's tensors.
                optimizer.zero_grad()
                _release_memory()
    rows: dict[str, dict[str, Any]] = {
        name: {"status": "out of memory"} for name in IMPLEMENTATIONS
    }
    for name, (_warm_up, *timed) in turns.items():
        seconds = [turn["seconds"] for turn in timed]
        rows[name] = {
            "status": "ok",
            **timed[-1],
            "seconds": statistics.median(seconds),
            "round_seconds": seconds,
            "tokens_a_second": token_ids.numel() / statistics.median(seconds),
        }
    return rows


def _turn(
    name: str, model: Any, optimizer: torch.optim.Optimizer, token_ids: torch.Tensor
) -> dict[str, Any]:
    model.set_attn_implementation(name)
    if token_ids.is_cuda:
        torch.cuda.synchronize(token_ids.device)
        torch.cuda.reset_peak_memory_stats(token_ids.device)
    calls_before, start = call_count(), time.perf_counter()
    for _ in range(STEPS_A_ROUND):
        loss = model(input_ids=token_ids, labels=token_ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    last_loss = loss.item()  # Waits for a GPU.
    seconds = (time.perf_counter() - start) / STEPS_A_ROUND
    calls = (call_count() - calls_before) // STEPS_A_ROUND
    if (calls > 0) != (name == "tilewise"):
        raise CommandError(f"a step with {name} attention made {calls} calls to tilewise")
    if not math.isfinite(last_loss):
        raise CommandError(f"the loss with {name} attention is {last_loss}")
    peak = torch.cuda.max_memory_allocated(token_ids.device) if token_ids.is_cuda else None
    return {"seconds": seconds, "peak_bytes": peak, "loss": last_loss, "kernel_calls": calls}


def _print(title: str, rows: dict[str, dict[str, Any]]) -> None:
    print(title)
    for name, row in rows.items():
        cells = [row["status"]]
        if row["status"] == "ok":
            cells = [f"{row['tokens_a_second']:,.0f} tokens/s", units.duration(row["seconds"])]
            if row["peak_bytes"] is not None:
                cells.append(units.size(row["peak_bytes"]))
            if rows["sdpa"]["status"] == "ok":
                cells.append(f"{rows['sdpa']['seconds'] / row['seconds']:.3f}x SDPA's speed")
        print(f"  {name:<9}", ", ".join(cells), flush=True)
