"""A report as bar charts of speed and of peak memory."""

from collections.abc import Callable, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from . import units
from .results import Absent, CaseResult, Measured, Report, contender_names

# Fixed for each contender, so that plots can be compared; told apart by the colour-blind too.
COLOURS = {
    "tilewise": "#0072b2",
    "unpaged": "#56b4e9",
    "invariant": "#000000",
    "fp8": "#332288",
    "cache": "#44aa99",
    "quantize": "#56b4e9",
    "unquantized": "#000000",
    "efficient": "#882255",
    "cudnn": "#e69f00",
    "fa2": "#009e73",
    "flash-attn": "#f0e442",
    "fa3": "#d55e00",
    "flex": "#cc79a7",
    "sdpa": "#e69f00",
    "standard": "#999999",
}
_BAR_INCHES = 0.16


def draw(report: Report) -> Figure:
    names = contender_names(report.results)
    heights = [
        0.7 + len(results) * (len(names) + 1) * _BAR_INCHES for results in report.sections.values()
    ]
    figure = Figure(figsize=(11, sum(heights) + 0.8), layout="constrained")
    grid = figure.subplots(len(heights), 2, squeeze=False, sharey="row", height_ratios=heights)
    for (speed, memory), (title, results) in zip(grid, report.sections.items(), strict=True):
        memory.set_xscale("log")
        _bars(speed, results, CaseResult.rate)
        _bars(memory, results, lambda result, name: (result.measured[name].peak_bytes or 0) / 2**20)
        speed.set(title=title, xlabel=f"{results[0].case.rate_unit}, more is faster")
        memory.set(title="Peak memory beyond the inputs", xlabel="MiB, log scale")
        labels = [f"{result.case.label}\n{result.case.dtype}" for result in results]
        speed.set_yticks(range(len(results)), labels, fontsize=9)
        speed.set_ylim(len(results) - 0.5, -0.5)
    figure.suptitle(report.heading, fontsize=10, wrap=True, parse_math=False)
    handles = [Patch(color=COLOURS[name], label=name) for name in names]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(names), frameon=False)
    return figure


def _bars(
    axes: Axes, results: Sequence[CaseResult], value_of: Callable[[CaseResult, str], float]
) -> None:
    for row, result in enumerate(results):
        thickness = 1 / (len(result.outcomes) + 1)
        for slot, (name, outcome) in enumerate(result.outcomes.items(), 1):
            y = row - 0.5 + slot * thickness
            if isinstance(outcome, Measured) and (value := value_of(result, name)):
                bar = axes.barh(y, value, thickness, color=COLOURS[name])
                axes.bar_label(bar, [units.figure(value)], padding=2, fontsize=8)
            elif isinstance(outcome, Absent):
                text, where = f"{name}: {outcome.status}", axes.get_yaxis_transform()
                axes.text(0.01, y, text, transform=where, va="center", fontsize=8, color="#666666")
    axes.margins(x=0.12)
    axes.spines[["top", "right"]].set_visible(False)
