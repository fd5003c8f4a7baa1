"""`tilewise bench`: its options, checked before anything slow starts."""

import importlib.util
import json
from pathlib import Path
from typing import Annotated

import typer

from .. import terminal
from ..errors import CommandError
from ..options import check_writable, comma_list, count_option, one_of, positive_integers
from .case import ELEMENT_BYTES
from .results import OURS, Absent
from .sets import PASSES, SETS, Sweep
from .tables import print_report

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def bench(
    set_name: Annotated[
        str | None, typer.Option("--set", help=f"A named set of cases: {', '.join(SETS)}.")
    ] = None,
    pass_name: Annotated[
        str, typer.Option("--pass", help=f"What to time: {', '.join(PASSES)}.")
    ] = "forward",
    batch: Annotated[int | None, count_option("Sequences. Default: 1.")] = None,
    length: Annotated[
        str | None,
        typer.Option(help="Lengths. Default: 2048,8192,32768; on a CPU 256,1024,4096."),
    ] = None,
    heads: Annotated[int | None, count_option("Query heads. Default: 32; on a CPU 4.")] = None,
    kv_heads: Annotated[int | None, count_option("Key and value heads. Default: --heads.")] = None,
    dim: Annotated[int | None, count_option("Head dimension. Default: 128.")] = None,
    causal: Annotated[bool, typer.Option("--causal", help="Hide later keys.")] = False,
    dtype: Annotated[
        str | None,
        typer.Option(
            help=f"{', '.join(ELEMENT_BYTES)}. Default: the set's, or float16; on a CPU float32."
        ),
    ] = None,
    device: Annotated[
        str | None,
        typer.Option(help="cpu, cuda or cuda:N. Default: the set's, or a supported GPU, or cpu."),
    ] = None,
    contenders: Annotated[
        str | None, typer.Option(help="Such as tilewise,cudnn. Default: all that can be imported.")
    ] = None,
    inputs: Annotated[
        Path | None, typer.Option(help="An .npz file of Q, K and V to use instead of random ones.")
    ] = None,
    json_path: Annotated[
        Path | None, typer.Option("--json", help="Write every figure to this file.")
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(help="Draw the results to this .png, .svg or .pdf file.")
    ] = None,
) -> None:
    """Measure time, memory and error beside standard attention and other libraries."""
    lengths = None if length is None else positive_integers("--length", length)
    sweep = Sweep(batch, lengths, heads, kv_heads, dim, causal)
    if set_name is not None and sweep != Sweep():
        raise CommandError(
            "--set brings its own shapes; leave out --batch, --length, --heads, --kv-heads, "
            "--dim and --causal"
        )
    _check_packages(plot is not None)
    for path in filter(None, (json_path, plot)):
        check_writable(path)
    if plot is not None:
        one_of("the suffix of --plot", plot.suffix.lower(), _PLOT_SUFFIXES)
    cases = sweep if set_name is None else SETS[one_of("--set", set_name, SETS)]
    dtype = None if dtype is None else one_of("--dtype", dtype, ELEMENT_BYTES)
    one_of("--pass", pass_name, PASSES)

    from .run import run

    names = None if contenders is None else comma_list(contenders)
    report = run(cases, pass_name, dtype, device, names, inputs)
    print_report(terminal.output(), report, compact=set_name is not None and SETS[set_name].compact)
    try:
        if json_path is not None:
            json_path.write_text(json.dumps(report.as_json(), indent=1) + "\n")
        if plot is not None:
            from .plot import draw

            draw(report).savefig(plot, dpi=150)
    except OSError as error:
        raise CommandError(f"cannot write the results: {error}") from error
    for result in report.results:
        for name, outcome in result.outcomes.items():
            if name in OURS and isinstance(outcome, Absent) and outcome.status == "failed":
                raise CommandError(f"{name} failed on {result.case.label}: {outcome.reason}")


def _check_packages(plotting: bool) -> None:
    if importlib.util.find_spec("torch") is None:
        raise CommandError("the benchmark needs PyTorch: pip install 'tilewise[torch]'")
    if plotting and importlib.util.find_spec("matplotlib") is None:
        raise CommandError("--plot needs Matplotlib: pip install 'tilewise[plot]'")
