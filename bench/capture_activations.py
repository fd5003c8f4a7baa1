"""Captures Q, K and V from a pretrained model on real text, for `tilewise bench --inputs`.

    python bench/capture_activations.py
    python bench/capture_activations.py --model HuggingFaceTB/SmolLM2-135M-Instruct smollm2.npz

Real scores are peaked and random ones are not, which changes both speed and error. The text is this
project's manual. One head is kept from each of up to 16 layers, spread from first to last.
"""

import argparse
import math
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AttentionInterface, AutoModel, AutoTokenizer, PreTrainedModel

REPOSITORY = Path(__file__).resolve().parents[1]
TOKENS = 1024
MOST_LAYERS = 16


@torch.inference_mode()
def capture(model: PreTrainedModel, token_ids: torch.Tensor) -> torch.Tensor:
    """Returns (3, tokens, layers, dim), as attention sees them: after any rotary embedding."""
    kept: list[torch.Tensor] = []

    def keep(
        module: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *rest: Any, **options: Any
    ) -> Any:
        head = len(kept) % q.shape[1]
        kv_head = head * k.shape[1] // q.shape[1]
        kept.append(torch.stack([q[0, head], k[0, kv_head], v[0, kv_head]]))
        return AttentionInterface()["sdpa"](module, q, k, v, *rest, **options)

    AttentionInterface.register("capture", keep)
    model.set_attn_implementation("capture")
    model(token_ids, use_cache=False)
    return torch.stack(kept[:: math.ceil(len(kept) / MOST_LAYERS)], dim=2)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("output", nargs="?", type=Path, default=REPOSITORY / "build" / "gpt2.npz")
    parser.add_argument("--model", default="openai-community/gpt2")
    arguments = parser.parse_args()
    output: Path = arguments.output
    output.parent.mkdir(parents=True, exist_ok=True)

    model = AutoModel.from_pretrained(arguments.model, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    text = "\n".join(page.read_text("utf-8") for page in sorted(REPOSITORY.glob("docs/*.md")))
    token_ids = torch.tensor([tokenizer.encode(text, verbose=False)])
    if token_ids.shape[1] < TOKENS:
        sys.exit(f"Error: the pages under docs/ have {token_ids.shape[1]} tokens; {TOKENS} needed")
    q, k, v = capture(model, token_ids[:, :TOKENS]).half().numpy()
    with output.open("wb") as file:
        np.savez(file, q=q, k=k, v=v)
    print(f"{output}: q, k and v of shape {q.shape}, {output.stat().st_size / 2**20:.1f} MiB")


if __name__ == "__main__":
    main()
