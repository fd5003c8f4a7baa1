"""Times one rank's share of a causal ring on one device, and sets it against the bytes to send.

    python bench/ring.py

The passes are those of ring_attention, but a transfer is only counted: it hands back what it was
given. So the whole is an estimate. It assumes that links reach their nominal rates, and that
transfers do not slow the kernels. The median of the rounds counts. A CPU takes small sizes.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tilewise._call import Inputs, Options
from tilewise._cli.bench import units
from tilewise.distributed import _passes

#: Bytes a second in one direction, for one H100: NVLink 4, and one 400 Gb/s port.
LINKS = {"NVLink": 450e9, "InfiniBand": 50e9}
#: For each score and component of a head.
OPERATIONS = {"forward": 4, "backward": 10}
CAUSAL = Options(window=(None, 0))

SIZES = {  # on a GPU, and on a CPU
    "tokens": (2**20, 4096),
    "ranks": (8, 8),
    "heads": (32, 4),
    "kv_heads": (8, 2),
    "dim": (128, 64),
    "rounds": (3, 3),
}


class LoneRank:
    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self.sent_bytes = 0

    def pass_on(self, tensors: Sequence[Tensor]) -> Callable[[], Sequence[Tensor]]:
        self.sent_bytes += sum(tensor.nbytes for tensor in tensors)
        return lambda: tensors


def seconds_of(work: Callable[[], object], device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    start = time.perf_counter()
    work()
    synchronize(device)
    return time.perf_counter() - start


def report(name: str, seconds: float, operations: float, sent_bytes: int) -> None:
    rate = units.figure(operations / seconds / 1e12)
    print(f"{name}: {units.duration(seconds)}, {rate} TFLOP/s, sends {units.size(sent_bytes)}")
    for link, bytes_a_second in LINKS.items():
        sending = sent_bytes / bytes_a_second
        print(
            f"  {link} at {bytes_a_second / 1e9:.0f} GB/s: {units.duration(sending)}, "
            f"{units.figure(100 * sending / seconds)}% of the work",
            flush=True,
        )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, defaults in SIZES.items():
        option = "--" + name.replace("_", "-")
        parser.add_argument(option, type=int, help="on a GPU {}, on a CPU {}".format(*defaults))
    parser.add_argument("--rank", type=int, default=0, help="whose share to time")
    parser.add_argument(
        "--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu"
    )
    arguments = parser.parse_args()
    for name, defaults in SIZES.items():
        if getattr(arguments, name) is None:
            setattr(arguments, name, defaults[arguments.device.type == "cpu"])
        if getattr(arguments, name) < 1:
            parser.error(f"--{name.replace('_', '-')} must be positive")
    if arguments.tokens % (2 * arguments.ranks):
        parser.error(f"--tokens is {arguments.tokens}; expected a multiple of 2 x ranks")
    if arguments.heads % arguments.kv_heads:
        parser.error(f"--kv-heads is {arguments.kv_heads}; expected a divisor of --heads")
    if not 0 <= arguments.rank < arguments.ranks:
        parser.error(f"--rank is {arguments.rank}; expected 0 to {arguments.ranks - 1}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    tokens, ranks, device = arguments.tokens, arguments.ranks, arguments.device
    heads, kv_heads, dim = arguments.heads, arguments.kv_heads, arguments.dim
    where = "the CPU" if device.type == "cpu" else torch.cuda.get_device_name(device)
    print(f"rank {arguments.rank} of {ranks}, {tokens:,} tokens, causal, on {where}")
    print(f"{heads} heads on {kv_heads} KV heads of {dim}, bfloat16", flush=True)

    torch.manual_seed(0)
    q, k, v, d_out = (
        torch.randn(1, tokens // ranks, count, dim, device=device, dtype=torch.bfloat16)
        for count in (heads, kv_heads, kv_heads, heads)
    )
    call = LoneRank(arguments.rank, ranks), Inputs(q, k, v), CAUSAL
    results = _passes.forward(*call)
    passes = {
        "forward": lambda: _passes.forward(*call),
        "backward": lambda: _passes.backward(*call, (True, True, True), results, d_out, None),
    }
    passes["backward"]()  # Kernels are compiled on first use.
    scores = heads * tokens * (tokens + 1) / 2 / ranks
    for name, work in passes.items():
        call[0].sent_bytes = 0
        seconds = statistics.median(seconds_of(work, device) for _ in range(arguments.rounds))
        sent_bytes = call[0].sent_bytes // arguments.rounds
        report(name, seconds, OPERATIONS[name] * scores * dim, sent_bytes)


if __name__ == "__main__":
    main()
