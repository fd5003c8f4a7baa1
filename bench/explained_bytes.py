"""Sets the bytes that `tilewise explain` counts against those that Nsight Compute measures.

    python bench/explained_bytes.py

Each case is one forward and one backward pass on the first GPU.
"""

import argparse
import sys
from dataclasses import replace

from claims import traffic
from claims.layer import LAYER

from tilewise import _core
from tilewise._cli.bench import machine
from tilewise._cli.bench.case import Case
from tilewise._cli.errors import CommandError

CASES = [
    LAYER,
    replace(LAYER, batch=2, length=8192, heads=32, kv_heads=8, dim=128, causal=True),
    replace(LAYER, batch=1, length=131072, heads=2, kv_heads=2, dim=128),  # a head outgrows L2
]
FIRST_GPU = ""


def explained(case: Case) -> tuple[float, float]:
    """The bytes to and from memory if L2 serves every repeat, and those asked of L2."""
    kind = _core.KernelSet(FIRST_GPU, case.dtype, case.dim, case.dim, ["backward"])
    lengths, heads = (case.length, case.length), (case.heads, case.kv_heads)
    found = _core.explain(kind, case.batch, lengths, heads, case.causal, (None, None))
    kernels = found.forward + found.backward
    return sum(x.distinct_bytes for x in kernels), sum(x.requested_bytes for x in kernels)


def main() -> None:
    argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    ).parse_args()
    device = machine.named_device("cuda:0")
    for case in CASES:
        distinct, requested = explained(case)
        measured = sum(
            x.read + x.written for x in traffic.count(case, ["tilewise"], device)["tilewise"]
        )
        print(
            f"{case.label}: {requested / 1e9:.2f} GB asked of L2, "
            f"{distinct / 1e9:.2f} GB distinct, "
            f"{measured / 1e9:.2f} GB measured; L2 absorbs {1 - measured / requested:.0%}",
            flush=True,
        )


if __name__ == "__main__":
    try:
        main()
    except CommandError as error:
        sys.exit(f"Error: {error}")
