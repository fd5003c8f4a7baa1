"""Measures what the FlashAttention paper (Dao et al., 2022) claims, with tilewise.

    python bench/paper.py layer --json layer.json

The figures are printed, and with --json also written, even if a later step fails.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from tilewise._cli.bench import machine
from tilewise._cli.errors import CommandError
from tilewise._cli.options import check_writable


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    claims = parser.add_subparsers(dest="claim", required=True)

    def add(name: str, device: str, summary: str) -> argparse.ArgumentParser:
        claim = claims.add_parser(name, help=summary, description=summary)
        claim.set_defaults(device=device)
        claim.add_argument("--json", type=Path, help="a file for every figure")
        return claim

    add("layer", "cuda", "time and DRAM traffic of one GPT-2-medium layer's attention")
    memory = add("memory", "cuda", "peak memory at lengths from 1K to 128K")
    memory.add_argument("--plot", type=Path, help="a PNG file")
    add("training", "cuda", "whole training steps of GPT-2 medium and BERT-large")
    tuning = add("fine-tuning", "cpu", "the loss of each step beside eager attention's")
    tuning.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    return parser.parse_args()


def measure(arguments: argparse.Namespace, record: dict[str, Any]) -> None:
    """Each claim is imported only when chosen: Transformers takes seconds to load."""
    device = machine.named_device(arguments.device)
    record["environment"] = machine.describe(device)
    print(", ".join(f"{name} {value}" for name, value in record["environment"].items()))
    if arguments.claim == "layer":
        from claims import layer

        layer.run(device, record)
    elif arguments.claim == "memory":
        from claims import memory_growth

        memory_growth.run(device, record, arguments.plot)
    elif arguments.claim == "training":
        from claims import training

        training.run(device, record)
    else:
        from claims import fine_tuning

        fine_tuning.run(record, arguments.model)


def main() -> None:
    arguments = parse_arguments()
    for path in filter(None, (arguments.json, getattr(arguments, "plot", None))):
        check_writable(path)
    record: dict[str, Any] = {}
    try:
        measure(arguments, record)
    finally:
        if arguments.json and record:
            arguments.json.write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    try:
        main()
    except CommandError as error:
        sys.exit(f"Error: {error}")
