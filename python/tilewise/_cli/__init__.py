"""The `tilewise` command. PyTorch is imported only by the commands that need it."""

import sys

import typer

from .bench.command import bench
from .errors import CommandError
from .explain.command import explain
from .generate.command import generate
from .info import info
from .precompile import precompile

app = typer.Typer(
    help="Exact attention for GPUs and CPUs, computed tile by tile.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for command in (generate, info, precompile, bench, explain):
    app.command()(command)


def main() -> None:
    try:
        app(prog_name="tilewise")
    except CommandError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(1)
