"""Checks and times forced kernel configurations beside a peer.

    python bench/tune.py --only "d128 causal" "" tile_keys=128 warpgroups=3,tile_keys=128

Each argument is a value for TILEWISE_FORCE; "" is the library's own choice. Rows are printed as
they finish, so a kernel that hangs loses none of the earlier ones.
"""

import argparse
import dataclasses
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from unittest import mock

import torch

from tilewise._cli.bench import timing, units
from tilewise._cli.bench.case import ELEMENT_BYTES, Case
from tilewise._cli.bench.contenders import CONTENDERS, Contender, named_contenders
from tilewise._cli.bench.inputs import load_activations
from tilewise._cli.bench.measure import measure
from tilewise._cli.bench.results import Absent, CaseResult, summarise
from tilewise._cli.bench.sets import PASSES, SETS
from tilewise._cli.errors import CommandError

LABEL_WIDTH = 48
CELL_WIDTH = 12


def forced(name: str, force: str) -> Contender:
    return dataclasses.replace(
        CONTENDERS["tilewise"],
        name=name,
        context=lambda case: mock.patch.dict(os.environ, TILEWISE_FORCE=force),
    )


def worst_row(result: torch.Tensor, expected: torch.Tensor) -> float:
    norms = expected.float().norm(dim=-1)
    differences = (result.float() - expected).norm(dim=-1)
    return float((differences / norms.clamp(min=norms.median())).max())


class RowComparison:
    """Compares every row with the peer's: a sample can miss the one tile that a race spoils."""

    def __init__(self, peer: str) -> None:
        self._peer = peer
        self._expected: Sequence[torch.Tensor] = ()
        self.worst: dict[str, float] = {}

    def __call__(self, name: str, results: Sequence[torch.Tensor]) -> None:
        if name == self._peer:
            self._expected = results
        elif self._expected:
            self.worst[name] = max(map(worst_row, results, self._expected))


def fault(result: CaseResult, name: str, peer: str, worst: float) -> str | None:
    outcome = result.outcomes[name]
    if isinstance(outcome, Absent):
        return f"{outcome.status}: {outcome.reason}"
    rounding = max(torch.finfo(getattr(torch, result.case.dtype)).eps, 1e-5)
    if result.case.fp8:
        rounding = torch.finfo(torch.float8_e4m3fn).eps / 4
    peer_error = result.measured[peer].error if peer in result.measured else 0.0
    rows_differ = worst > 8 * rounding and not result.case.dropout  # Dropout masks differ anyway.
    if outcome.error > max(2 * peer_error, rounding) or rows_differ:
        errors = ", ".join(f"{error:.1e}" for error in outcome.gradient_errors or [outcome.error])
        return f"WRONG: error {errors}, worst row {worst:.1e} from {peer}'s"
    return None


def cell(result: CaseResult, name: str, peer: str) -> str:
    outcome = result.outcomes[name]
    if isinstance(outcome, Absent):
        return outcome.status
    ratio = result.speed_up(name, peer)
    rate = units.figure(result.case.rate(outcome.seconds))
    return rate if ratio is None or name == peer else f"{rate} {ratio:.3f}"


def print_row(label: str, cells: list[str]) -> None:
    print(f"{label:<{LABEL_WIDTH}}", *(f"{text:>{CELL_WIDTH}}" for text in cells), flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("forces", nargs="*", default=[""], metavar="FORCE")
    parser.add_argument("--set", default="dense", choices=SETS)
    parser.add_argument("--pass", dest="pass_name", default="forward", choices=PASSES)
    parser.add_argument(
        "--only",
        action="append",
        metavar="WORDS",
        help="keep cases whose label, section and type have all these words, and none written as "
        "'!word'; repeat to keep more",
    )
    parser.add_argument("--peer", help="default: cudnn on a GPU, sdpa on a CPU")
    parser.add_argument("--dtype", choices=ELEMENT_BYTES)
    parser.add_argument("--inputs", type=Path, help="captured Q, K and V")
    parser.add_argument("--rounds", type=int, default=timing.ROUNDS, choices=range(1, 21))
    return parser.parse_args()


def matches(case: Case, section: str, query: str) -> bool:
    words = f"{case.label} {case.dtype} {section}".lower().replace(",", "").split()
    return all((w.lstrip("!") in words) != w.startswith("!") for w in query.lower().split())


def main() -> int:
    arguments = parse_arguments()
    case_set = SETS[arguments.set].in_pass(arguments.pass_name)
    if arguments.dtype:
        case_set = case_set.in_dtype(arguments.dtype)
    activations = load_activations(arguments.inputs) if arguments.inputs else None
    cases = [
        case
        for section, members in case_set.sections.items()
        for case in members
        if any(matches(case, section, query) for query in arguments.only or [""])
        and (activations is None or case.dim == activations.dim)
    ]
    if not cases:
        raise CommandError(f"no case of set '{arguments.set}' is left")
    device = torch.device(case_set.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda" and not torch.cuda.is_available():
        raise CommandError(f"set '{arguments.set}' needs a GPU, and PyTorch finds none")
    peer = arguments.peer or ("cudnn" if device.type == "cuda" else "sdpa")
    forces = {f"#{number}": force for number, force in enumerate(arguments.forces, 1)}
    contenders = named_contenders([peer], device) + [forced(*entry) for entry in forces.items()]

    for name, force in forces.items():
        print(name, force or "(default)")
    print_row("rate, and ratio to the peer", [peer, *forces])
    results, any_fault = [], False
    for case in cases:
        rows = RowComparison(peer)
        result = measure(
            case, contenders, device, activations=activations, rounds=arguments.rounds, inspect=rows
        )
        results.append(result)
        label = case.label if device.type == "cuda" else f"{case.label} {case.dtype}"
        print_row(label, [cell(result, name, peer) for name in result.outcomes])
        if isinstance(absent := result.outcomes[peer], Absent) and absent.status != "unsupported":
            print(f"  {peer} {absent.status}: {absent.reason}", flush=True)
        for name in forces:
            if problem := fault(result, name, peer, rows.worst.get(name, 0.0)):
                any_fault = True
                print(f"  {name} {problem}", flush=True)

    summaries = [summarise(results, name, peer) for name in forces]
    print_row("geometric mean", ["", *(f"{s.geometric_mean:.3f}" if s else "-" for s in summaries)])
    print_row("minimum", ["", *(f"{s.minimum:.3f}" if s else "-" for s in summaries)])
    errors = [[r.measured[n].error for r in results if n in r.measured] for n in (peer, *forces)]
    print_row("largest error", [f"{max(values):.1e}" if values else "-" for values in errors])
    return int(any_fault)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except CommandError as error:
        sys.exit(f"Error: {error}")
