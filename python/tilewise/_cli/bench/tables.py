"""A report as tables."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table

from . import units
from .results import (
    BASELINE,
    FASTEST_PEER,
    QUANTIZE,
    SUBJECT,
    UNQUANTIZED,
    Absent,
    CaseResult,
    Report,
    quantizing_pays_from,
    summarise_peers,
)

_SHORT_STATUS = {"out of memory": "OOM", "unsupported": "n/a", "failed": "failed"}
_MOST_SPACED_COLUMNS = 4


def print_report(console: Console, report: Report, *, compact: bool) -> None:
    console.print(report.heading)
    if report.read_bandwidth is not None:
        console.print(f"Memory is read at {units.figure(report.read_bandwidth)} GB/s.")
    for dtype, rate in report.product_rates.items():
        console.print(f"Matrices of {dtype} are multiplied at {units.figure(rate)} TFLOP/s.")
    for title, results in report.sections.items():
        if compact:
            console.print("", _rates(title, results, report))
            for note in dict.fromkeys(note for result in results for note in _notes(result)):
                console.print(note, style="dim")
        else:
            for result in results:
                console.print("", _details(result, report.read_bandwidth))
                for note in _notes(result):
                    console.print(note, style="dim")
        for subject in (SUBJECT, QUANTIZE):
            if summarise_peers(results, subject):
                console.print("", _ratios(results, subject))
        several_lengths = len({result.case.length for result in results}) > 1
        if several_lengths and UNQUANTIZED in summarise_peers(results, QUANTIZE):
            length = quantizing_pays_from(results)
            verdict = (
                f"pays from length {length} on" if length else "does not pay at the longest length"
            )
            console.print(f"Quantising {verdict}.")


def _table(title: str | None, first: str, *headers: str) -> Table:
    return Table(
        Column(first, overflow="fold"),
        *(Column(header, justify="right", overflow="fold") for header in headers),
        title=title,
        title_justify="left",
        title_style="bold",
        box=box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
        padding=(0, 0, 0, 1),
    )


def _ratio(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}x"


def _notes(result: CaseResult) -> list[str]:
    return [
        f"{name}, {outcome.status}: {outcome.reason}"
        for name, outcome in result.outcomes.items()
        if isinstance(outcome, Absent)
    ]


def _percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.1%}"


def _details(result: CaseResult, read_bandwidth: float | None) -> Table:
    case = result.case
    headers = ["time", case.rate_unit, "peak memory", "error"]
    if case.paged:
        headers += [f"vs {SUBJECT}", *(["of bandwidth"] if case.decode else [])]
    elif BASELINE in result.outcomes:
        headers += ["speed-up", "memory saved"]
    table = _table(f"{case.label} {case.dtype}", "contender", *headers)
    for name, outcome in result.outcomes.items():
        if isinstance(outcome, Absent):
            table.add_row(name, outcome.status, style="yellow")
            continue
        if case.paged:
            ratio, share = result.speed_up(name, SUBJECT), result.share_of(read_bandwidth, name)
        else:
            ratio, share = result.speed_up(name, BASELINE), result.memory_saved(name)
        cells = [
            units.duration(outcome.seconds),
            units.figure(result.rate(name)),
            "-" if outcome.peak_bytes is None else units.size(outcome.peak_bytes),
            f"{outcome.error:.1e}",
            _ratio(ratio),
            _percent(share),
        ]
        table.add_row(name, *cells[: len(headers)], style="bold" if name == SUBJECT else None)
    return table


def _rates(title: str, results: Sequence[CaseResult], report: Report) -> Table:
    names = list(results[0].outcomes)
    dtypes = {result.case.dtype for result in results}
    subject_headers = ["vs best", "error", "ceil"] if SUBJECT in names else []
    shared = [*dtypes] if len(dtypes) == 1 else []
    heading = ", ".join([title, *shared, results[0].case.rate_unit])
    table = _table(heading, "case", *names, *subject_headers)
    if len(names) > _MOST_SPACED_COLUMNS:
        table.padding = 0
    for result in results:
        case = result.case
        cells = [
            _SHORT_STATUS[outcome.status]
            if isinstance(outcome, Absent)
            else units.figure(case.rate(outcome.seconds))
            for outcome in result.outcomes.values()
        ]
        if own := result.measured.get(SUBJECT):
            cells += [_ratio(result.speed_up(SUBJECT, FASTEST_PEER)), f"{own.error:.1e}"]
            ceiling = report.ceiling_of(case)
            cells.append(f"{result.rate(SUBJECT) / ceiling:.0%}" if ceiling else "-")
        label = case.label.removesuffix(" backward")  # The title says so.
        table.add_row(label if shared else f"{label} {case.dtype}", *cells)
    return table


def _ratios(results: Sequence[CaseResult], subject: str) -> Table:
    table = _table(None, f"{subject}'s speed against", "geometric mean", "minimum", "cases")
    for peer, summary in summarise_peers(results, subject).items():
        means = f"{summary.geometric_mean:.3f}x", f"{summary.minimum:.3f}x"
        table.add_row(peer, *means, f"{summary.cases} of {len(results)}")
    return table
