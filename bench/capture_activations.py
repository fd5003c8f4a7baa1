"""Captures Q, K and V from pretrained GPT-2 on real text, for `tilewise bench --inputs`.

    python bench/capture_activations.py

Real scores are peaked and random ones are not, which changes both speed and error. The text is this
project's manual. One head is kept from each layer, so early and late layers are both present.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import torch
from transformers import AutoTokenizer, GPT2Model

REPOSITORY = Path(__file__).resolve().parents[1]
MODEL = "openai-community/gpt2"


@torch.inference_mode()
def capture(model: GPT2Model, token_ids: torch.Tensor) -> torch.Tensor:
    """Returns (3, tokens, layers, dim)."""
    heads: int = model.config.n_head
    kept: list[torch.Tensor] = []

    def keep(_module: object, _inputs: object, qkv: torch.Tensor) -> None:
        kept.append(qkv.view(qkv.shape[1], 3, heads, -1)[:, :, len(kept) % heads])

    hooks = [
        module.register_forward_hook(keep)
        for name, module in model.named_modules()
        if name.endswith(".attn.c_attn")
    ]
    model(token_ids, use_cache=False)
    for hook in hooks:
        hook.remove()
    return torch.stack(kept, dim=2).transpose(0, 1)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("output", nargs="?", type=Path, default=REPOSITORY / "build" / "gpt2.npz")
    output: Path = parser.parse_args().output
    output.parent.mkdir(parents=True, exist_ok=True)

    model = GPT2Model.from_pretrained(MODEL)
    tokens = model.config.n_positions
    text = "\n".join(page.read_text("utf-8") for page in sorted(REPOSITORY.glob("docs/*.md")))
    token_ids = torch.tensor([AutoTokenizer.from_pretrained(MODEL).encode(text, verbose=False)])
    if token_ids.shape[1] < tokens:
        sys.exit(f"Error: the pages under docs/ have {token_ids.shape[1]} tokens; {tokens} needed")
    q, k, v = capture(model, token_ids[:, :tokens]).half().numpy()
    with output.open("wb") as file:
        np.savez(file, q=q, k=k, v=v)
    print(f"{output}: q, k and v of shape {q.shape}, {output.stat().st_size / 2**20:.1f} MiB")


if __name__ == "__main__":
    main()
