"""`tilewise info`"""

from rich.table import Column, Table
from rich.text import Text

import tilewise

from .. import _core
from . import terminal


def info() -> None:
    """Show the version, the back ends, and why any is unavailable."""
    table = Table("back end", "part", "status", Column("detail", overflow="fold"), box=None)
    table.pad_edge = False
    for component in _core.components():
        if not component.available:
            status = Text("unavailable", style="yellow")
        else:
            status = Text("in use" if component.selected else "available", style="green")
        table.add_row(component.backend, component.name, status, component.detail)
    console = terminal.output()
    console.print(f"tilewise {tilewise.__version__}\n")
    console.print(table)
    console.print(f"\nKernel cache: {_core.cache_folder()}", soft_wrap=True)
