"""Trains a small causal model on one long sequence, which the ranks share.

    torchrun --standalone --nproc-per-node 2 examples/ring_attention.py

The losses are the same, up to rounding, for any number of ranks. Each rank takes a GPU if its
machine has one for each, and otherwise the CPU.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn

from tilewise.distributed import ring_attention, shard

TEXT = Path(__file__).resolve().parents[1] / "docs" / "api.md"
HEADS, KV_HEADS, DIM = 4, 2, 32


class Model(nn.Module):
    """One layer of attention over bytes."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(256, HEADS * DIM)
        self.positions = nn.Embedding(length, HEADS * DIM)
        self.qkv = nn.Linear(HEADS * DIM, (HEADS + 2 * KV_HEADS) * DIM)
        self.logits = nn.Linear(HEADS * DIM, 256)

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        x = self.tokens(tokens) + self.positions(positions)
        q, k, v = self.qkv(x).unflatten(-1, (-1, DIM)).split((HEADS, KV_HEADS, KV_HEADS), dim=2)
        return self.logits(x + ring_attention(q, k, v, causal=True).flatten(2))


def train(length: int, steps: int, device: torch.device) -> None:
    text = torch.tensor(list(TEXT.read_bytes()), device=device)
    positions = torch.arange(length, device=device)[None]
    tokens, labels = text[positions % len(text)], text[(positions + 1) % len(text)]
    # Labels are shifted first: in a shard, the next row is not always the next token.
    tokens, labels, positions = shard(tokens), shard(labels), shard(positions)

    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(Model(length).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    for step in range(steps):
        # The mean of the ranks' gradients is the gradient of the mean over the whole sequence.
        loss = nn.functional.cross_entropy(model(tokens, positions)[0], labels[0])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total = loss.detach()
        dist.all_reduce(total)
        if dist.get_rank() == 0:
            print(f"step {step}: loss {total.item() / dist.get_world_size():.5f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--length", type=int, default=3072, help="a multiple of 2 x ranks")
    parser.add_argument("--steps", type=int, default=10)
    arguments = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start it with torchrun, as in: torchrun --standalone --nproc-per-node 2 ...")
    if arguments.length < 1:
        parser.error(f"--length is {arguments.length}; expected a positive number")

    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
        # Over Gloo, the ranks compare their shapes without waiting for the GPU.
        dist.init_process_group("cpu:gloo,cuda:nccl")
    else:
        device = torch.device("cpu")
        dist.init_process_group("gloo")
    train(arguments.length, arguments.steps, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
