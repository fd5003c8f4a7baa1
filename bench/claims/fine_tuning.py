"""Fine-tunes two copies of a pretrained model on this project's manual, and compares their losses.

Both are in FP32 and without dropout, and see the same text, so only rounding sets them apart.
"""

from pathlib import Path
from typing import Any

import torch
import transformers

import tilewise.transformers  # noqa: F401
from tilewise._cli.errors import CommandError
from tilewise._core import call_count

MANUAL = Path(__file__).resolve().parents[2] / "docs"
STEPS = 200
LENGTH = 64
LEARNING_RATE = 5e-5
TOLERANCE = 0.01


class _Trainee:
    def __init__(self, name: str, attention: str) -> None:
        self._model: Any = transformers.AutoModelForCausalLM.from_pretrained(
            name, attn_implementation=attention, dtype=torch.float32
        )
        self._model.train(False)  # Turns dropout off, and leaves gradients on.
        # Updating this table is slow, and it has no part in attention.
        self._model.get_input_embeddings().requires_grad_(False)
        trained = [weight for weight in self._model.parameters() if weight.requires_grad]
        self._optimizer = torch.optim.AdamW(trained, LEARNING_RATE, fused=True)
        self.record: dict[str, Any] = {"losses": [], "kernel_calls": 0}

    def step(self, batch: torch.Tensor) -> float:
        calls_before = call_count()
        loss = self._model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        self.record["kernel_calls"] += call_count() - calls_before
        self.record["losses"].append(loss.item())
        return float(loss.item())


def run(record: dict[str, Any], name: str) -> None:
    text = "\n".join(page.read_text("utf-8") for page in sorted(MANUAL.glob("*.md")))
    try:
        tokens = transformers.AutoTokenizer.from_pretrained(name).encode(text, verbose=False)
        eager, ours = (_Trainee(name, attention) for attention in ("eager", "tilewise"))
    except (OSError, ValueError) as error:
        raise CommandError(f"cannot load the model {name}: {str(error).splitlines()[0]}") from error
    if len(tokens) <= LENGTH:
        raise CommandError(
            f"{name} makes {len(tokens)} tokens of the manual; a step takes {LENGTH}"
        )
    record["environment"]["Transformers"] = transformers.__version__
    record.update(model=name, length=LENGTH, eager=eager.record, tilewise=ours.record)

    differences = []
    starts = torch.randint(
        len(tokens) - LENGTH, (STEPS,), generator=torch.Generator().manual_seed(0)
    )
    for step, start in enumerate(starts.tolist(), 1):
        batch = torch.tensor([tokens[start : start + LENGTH]])
        expected, actual = eager.step(batch), ours.step(batch)
        differences.append(abs(actual - expected) / expected)
        if step == 1 or step % 20 == 0:
            print(f"step {step:>3}: eager {expected:.6f}, tilewise {actual:.6f}", flush=True)

    largest = float(torch.tensor(differences).max())  # Unlike Python's max, this keeps a NaN.
    record["largest_relative_difference"] = largest
    calls = eager.record["kernel_calls"], ours.record["kernel_calls"]
    print(f"largest relative difference of the loss in {STEPS} steps: {largest:.1e}")
    print(f"calls to our kernels: eager {calls[0]}, tilewise {calls[1]}")
    if calls[0] or not calls[1]:
        raise CommandError(f"{name} does not run the attention implementation that it is given")
    if not largest <= TOLERANCE:
        raise CommandError(f"the losses differ by more than {TOLERANCE:.0%}")
