"""The peak memory of forward plus backward as sequences grow, beside standard attention's."""

import math
import statistics
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure

from tilewise._cli.bench import memory, units
from tilewise._cli.bench.case import Case
from tilewise._cli.bench.contenders import CONTENDERS
from tilewise._cli.bench.inputs import make_inputs
from tilewise._cli.bench.passes import Passes
from tilewise._cli.bench.plot import COLOURS
from tilewise._cli.bench.results import BASELINE, SUBJECT
from tilewise._cli.errors import CommandError

SHAPE = Case(batch=1, length=1024, heads=16, kv_heads=16, dim=64, dtype="bfloat16", backward=True)
LENGTHS = [1024 << doublings for doublings in range(8)]


def run(device: torch.device, record: dict[str, Any], plot: Path | None) -> None:
    record["case"] = {name: value for name, value in asdict(SHAPE).items() if name != "length"}
    record["contenders"] = curves = {}
    for name in (SUBJECT, BASELINE):
        peaks: dict[int, int] = {}
        curves[name] = curve = dict[str, Any](peak_bytes=peaks, out_of_memory_at=None)
        _peak_bytes(name, SHAPE, device)  # Libraries allocate their lasting buffers.
        for length in LENGTHS:
            try:
                peaks[length] = _peak_bytes(name, replace(SHAPE, length=length), device)
            except (MemoryError, torch.OutOfMemoryError):
                curve["out_of_memory_at"] = length
                print(f"{name:<9} N{length:<7} out of memory")
                break
            print(f"{name:<9} N{length:<7} {units.size(peaks[length])}", flush=True)
        if len(peaks) > 1:
            logarithms = ([math.log(x) for x in axis] for axis in (peaks, peaks.values()))
            curve["exponent"] = statistics.linear_regression(*logarithms).slope
            print(f"{name:<9} grows as length to the power {curve['exponent']:.2f}")
    if plot is not None:
        _draw(curves, record["environment"]["device"]).savefig(plot, format="png", dpi=110)


def _peak_bytes(name: str, case: Case, device: torch.device) -> int:
    memory.require(
        case.input_bytes + case.result_bytes + CONTENDERS[name].extra_bytes(case), device
    )
    passes = Passes(CONTENDERS[name], case, make_inputs(case, device))
    results: list[torch.Tensor] = []
    peak = memory.peak_bytes(lambda: results.extend(passes.whole()), device)
    if not peak:
        raise CommandError("this system does not show a process's peak memory")
    if not all(result.isfinite().all() for result in results):
        raise CommandError(f"{name} gave NaN or infinity on {case.label}")
    return peak


def _draw(curves: dict[str, dict[str, Any]], device_name: str) -> Figure:
    figure = Figure(figsize=(6.4, 3.8), layout="constrained")
    axes = figure.subplots()
    for name, curve in curves.items():
        peaks, limit = curve["peak_bytes"], curve["out_of_memory_at"]
        label = name if limit is None else f"{name}: out of memory at {limit / 1024:g}K"
        mebibytes = [peak / 2**20 for peak in peaks.values()]
        axes.loglog(list(peaks), mebibytes, "o-", color=COLOURS[name], label=label)
    axes.set_xticks(LENGTHS, [f"{length / 1024:g}K" for length in LENGTHS])
    axes.minorticks_off()
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.set(xlabel="sequence length", ylabel="peak memory beyond the inputs, MiB")
    shape = f"B{SHAPE.batch} H{SHAPE.heads} d{SHAPE.dim} {SHAPE.dtype}"
    axes.set_title(f"Forward plus backward, {shape}\n{device_name}", fontsize=10)
    axes.grid(color="#e6e6e6")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    return figure
