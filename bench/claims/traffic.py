"""Counts the bytes that a step's kernels move to and from a GPU's DRAM, with Nsight Compute.

`count` starts the profiler, which runs this file as a script.
"""

import csv
import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from tilewise._cli.bench.case import Case
from tilewise._cli.bench.contenders import CONTENDERS
from tilewise._cli.bench.inputs import make_inputs
from tilewise._cli.bench.passes import Passes
from tilewise._cli.errors import CommandError

READ, WRITTEN = "dram__bytes_read.sum", "dram__bytes_write.sum"
# The kernel of torch.cuda._sleep. One precedes each contender's step, to tell the steps apart.
MARKER = "spin_kernel"


@dataclass(frozen=True)
class Kernel:
    name: str
    read: int
    written: int


def count(case: Case, names: Sequence[str], device: torch.device) -> dict[str, list[Kernel]]:
    if shutil.which("ncu") is None:
        raise CommandError("counting DRAM bytes needs Nsight Compute, and ncu is not on the PATH")
    with tempfile.NamedTemporaryFile(suffix=".csv") as log:
        command = [
            *("ncu", "--profile-from-start", "off", "--metrics", f"{READ},{WRITTEN}"),
            *("--clock-control", "none", "--cache-control", "none"),
            *("--csv", "--print-units", "base", "--force-overwrite", "--log-file", log.name),
            *(sys.executable, __file__, json.dumps(asdict(case)), str(device), *names),
        ]
        status = subprocess.run(command, check=False).returncode
        report = Path(log.name).read_text()
    try:
        if status != 0:
            raise ValueError(f"its exit status is {status}")
        return dict(zip(names, _steps(report), strict=True))
    except (KeyError, ValueError) as error:
        raise CommandError(f"ncu gave no count for each step ({error}):\n{report}") from error


def _steps(report: str) -> list[list[Kernel]]:
    """The report has a line for each kernel and metric, among the profiler's own messages."""
    launches: dict[tuple[str, str], dict[str, int]] = {}
    for row in csv.DictReader(line for line in report.splitlines() if line.startswith('"')):
        metrics = launches.setdefault((row["ID"], row["Kernel Name"]), {})
        metrics[row["Metric Name"]] = round(float(row["Metric Value"].replace(",", "")))
    steps: list[list[Kernel]] = []
    for (_, name), metrics in launches.items():
        if MARKER in name:
            steps.append([])
        elif steps:
            steps[-1].append(Kernel(name, metrics[READ], metrics[WRITTEN]))
    if not steps or not all(steps):
        raise ValueError("a step has no kernels")
    return steps


def _run_steps(case: Case, device: torch.device, names: Sequence[str]) -> None:
    torch.cuda.set_device(device)
    inputs = make_inputs(case, device)
    for name in names:
        with CONTENDERS[name].context(case):
            passes = Passes(CONTENDERS[name], case, inputs)
            passes.whole()
            torch.cuda.synchronize()
            with torch.cuda.profiler.profile():
                torch.cuda._sleep(1)  # type: ignore[no-untyped-call]
                passes.whole()
                torch.cuda.synchronize()


if __name__ == "__main__":
    _run_steps(Case(**json.loads(sys.argv[1])), torch.device(sys.argv[2]), sys.argv[3:])
