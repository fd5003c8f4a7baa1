"""Trains a GPT-2-shaped model through Transformers, with the attention implementation you choose.

The text is this project's manual: its bytes for a new model, its tokens for a pretrained one.
Where a default has two values, the first is for a GPU and the second for a CPU.
"""

import argparse
import resource
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GPT2Config

import tilewise.transformers  # noqa: F401 (registers attn_implementation="tilewise")

MANUAL = Path(__file__).resolve().parents[1] / "docs"
HEAD_DIM = 64


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def parse_arguments(gpu: bool) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    option = parser.add_argument
    option("--attention", choices=("tilewise", "sdpa", "eager"), default="tilewise")
    option("--pretrained", metavar="NAME", help="a GPT-2 on Hugging Face or in a folder")
    option("--layers", type=positive, help="default: 12 or 2")
    option("--heads", type=positive, help=f"each {HEAD_DIM} wide; default: 12 or 2")
    option("--batch", type=positive, default=8 if gpu else 1, help="default: 8 or 1")
    option("--length", type=positive, default=1024 if gpu else 512, help="default: 1024 or 512")
    option("--dropout", type=float, default=0.1, help="default: 0.1")
    option("--steps", type=positive, default=20, help="default: 20")
    arguments = parser.parse_args()
    if arguments.pretrained and (arguments.layers or arguments.heads):
        parser.error("--pretrained brings its own --layers and --heads")
    if not 0 <= arguments.dropout < 1:
        parser.error(f"--dropout is {arguments.dropout}; it must be at least 0 and under 1")
    if arguments.length < 2:
        parser.error("--length must be at least 2, so that there is a token to predict")
    arguments.layers = arguments.layers or (12 if gpu else 2)
    arguments.heads = arguments.heads or (12 if gpu else 2)
    return arguments


def model_and_tokens(arguments: argparse.Namespace, device: torch.device) -> tuple[Any, list[int]]:
    text = "\n".join(page.read_text("utf-8") for page in sorted(MANUAL.glob("*.md")))
    settings = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), arguments.dropout)
    settings["attn_implementation"] = arguments.attention
    if (name := arguments.pretrained) is None:
        config = GPT2Config(
            n_layer=arguments.layers,
            n_head=arguments.heads,
            n_embd=arguments.heads * HEAD_DIM,
            n_positions=arguments.length,
            **settings,
        )
        with device:
            model = AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call]
        return model, list(text.encode())
    try:
        config = AutoConfig.from_pretrained(name)
        if not isinstance(config, GPT2Config):
            raise ValueError(f"it is a {config.model_type}, not a GPT-2")
        if arguments.length > config.n_positions:
            raise ValueError(f"it takes a --length of at most {config.n_positions}")
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **settings)
        return model, AutoTokenizer.from_pretrained(name).encode(text, verbose=False)
    except (OSError, ValueError) as error:
        sys.exit(f"Error: cannot train {name}: {str(error).splitlines()[0]}")


def main() -> None:
    gpu = torch.cuda.is_available()
    device = torch.device("cuda" if gpu else "cpu")
    arguments = parse_arguments(gpu)
    torch.manual_seed(0)
    model, token_ids = model_and_tokens(arguments, device)
    model.to(device).train()
    tokens = torch.tensor(token_ids, device=device)
    starts = torch.randint(len(tokens), (arguments.steps, arguments.batch, 1), device=device)
    learning_rate = 5e-5 if arguments.pretrained else 5e-4
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate, fused=True)

    seconds = []
    for step, start in enumerate(starts, 1):
        began = time.perf_counter()
        batch = tokens[(start + torch.arange(arguments.length, device=device)) % len(tokens)]
        with torch.autocast(device.type, torch.bfloat16, enabled=gpu):
            loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step:>4}  loss {loss.item():.4f}", flush=True)  # item() waits for a GPU.
        seconds.append(time.perf_counter() - began)

    # The median leaves out the first step, which compiles and allocates.
    rate = arguments.batch * arguments.length / statistics.median(seconds)
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    peak = (torch.cuda.max_memory_allocated() if gpu else resident) / 2**20
    print(f"{arguments.attention} on {device}: {rate:,.0f} tokens/s, peak memory {peak:,.0f} MiB")


if __name__ == "__main__":
    main()
