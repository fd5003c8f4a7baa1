"""The attention of one GPT-2-medium layer, forward plus backward, beside standard attention."""

from dataclasses import asdict, replace
from typing import Any

import torch

from tilewise._cli.bench import units
from tilewise._cli.bench.case import Case
from tilewise._cli.bench.contenders import named_contenders
from tilewise._cli.bench.measure import measure
from tilewise._cli.bench.results import BASELINE, SUBJECT, Absent
from tilewise._cli.errors import CommandError

from . import traffic

LAYER = Case(batch=64, length=1024, heads=16, kv_heads=16, dim=64, dtype="bfloat16", backward=True)


def run(device: torch.device, record: dict[str, Any]) -> None:
    names = [SUBJECT, "cudnn" if device.type == "cuda" else "sdpa", BASELINE]
    record["case"] = asdict(LAYER)
    record["contenders"] = rows = _times(names, device)
    for name, row in rows.items():
        row["speed_up"] = rows[BASELINE]["seconds"] / row["seconds"]
        print(
            f"{name:<9} {units.duration(row['forward']['seconds'])} + "
            f"{units.duration(row['backward']['seconds'])} = {units.duration(row['seconds'])}, "
            f"{row['speed_up']:.2f}x standard attention's speed",
            flush=True,
        )
    if device.type != "cuda":
        return

    torch.cuda.empty_cache()
    for name, kernels in traffic.count(LAYER, names, device).items():
        rows[name]["kernels"] = [asdict(kernel) for kernel in kernels]
        rows[name]["dram_bytes"] = sum(kernel.read + kernel.written for kernel in kernels)
    for name, row in rows.items():
        row["traffic_reduction"] = rows[BASELINE]["dram_bytes"] / row["dram_bytes"]
        print(
            f"{name:<9} {row['dram_bytes'] / 1e9:.2f} GB to and from DRAM in {len(row['kernels'])} "
            f"kernels; standard attention moves {row['traffic_reduction']:.1f}x that"
        )


def _times(names: list[str], device: torch.device) -> dict[str, dict[str, Any]]:
    rows: dict[str, dict[str, Any]] = {name: {"seconds": 0.0} for name in names}
    for pass_name, case in {"forward": replace(LAYER, backward=False), "backward": LAYER}.items():
        for name, outcome in measure(
            case, named_contenders(names, device), device
        ).outcomes.items():
            if isinstance(outcome, Absent):
                raise CommandError(f"{name}, {pass_name}: {outcome.status}: {outcome.reason}")
            rows[name][pass_name] = {"seconds": outcome.seconds, **asdict(outcome)}
            rows[name]["seconds"] += outcome.seconds
    return rows
