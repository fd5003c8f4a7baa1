"""Prints an explanation."""

from collections.abc import Iterator, Mapping, Sequence

from rich.console import Console

from ... import _core
from ..bench.units import duration, figure, size
from .costs import Ceilings, Shape

_MAP_COLUMNS = 64
_Line = tuple[str, str]


def print_explanation(
    console: Console,
    shape: Shape,
    found: _core.Explanation,
    passes: Mapping[str, Sequence[_core.KernelAccount]],
    ceilings: Ceilings | None,
    draw_map: bool,
    is_real_card: bool,
) -> None:
    card = found.hardware
    console.print(
        f"sm_{card.architecture}{'' if is_real_card else ', assuming'}: "
        f"{card.multiprocessors} multiprocessors, "
        f"{size(card.shared_bytes)} of shared memory a block, {size(card.l2_bytes)} of L2"
    )
    if ceilings:
        rates = f"{figure(ceilings.flops / 1e12)} TFLOP/s and {figure(ceilings.bytes / 1e9)} GB/s"
        console.print(f"{rates}, {ceilings.source}")
    for name, kernels in passes.items():
        saves = ", saving the state for backward" if name == "forward" and found.backward else ""
        console.print(f"\n{name.capitalize()}{saves}", style="bold")
        lines: list[_Line] = []
        for kernel in kernels:
            lines += [("kernel", f"{kernel.name}\n{kernel.job}"), *_kernel_lines(kernel, draw_map)]
        useful = found.visible_pairs * shape.flops_per_pair(name)
        lines += _totals(kernels, useful, shape.standard_bytes(name), ceilings)
        for label, text in lines:  # not as a table, which would break a kernel's name
            console.print(f"{label:<10}" + text.replace("\n", "\n" + 10 * " "), soft_wrap=True)
    if any("summarize_mask" in kernel.name for kernel in found.forward):
        console.print("\nTiles that the mask leaves empty count as visited; a call skips them.")


def _kernel_lines(kernel: _core.KernelAccount, draw_map: bool) -> Iterator[_Line]:
    tiles = kernel.tiles
    if not tiles.rows:
        return
    rows, columns = ("keys", "queries") if tiles.rows_are_keys else ("queries", "keys")
    yield (
        "  launch",
        f"{kernel.blocks:,} blocks of {kernel.threads} threads, "
        f"{size(kernel.shared_bytes)} of shared memory each",
    )
    row_kind = rows if tiles.packed_heads == 1 else f"rows ({tiles.packed_heads} to a query)"
    layout = [f"{tiles.rows} {row_kind} x {tiles.columns} {columns}"]
    if tiles.rows_left_out:
        layout.append(f"but {tiles.rows - tiles.rows_left_out} rows in the first")
    if kernel.key_parts > 1:
        layout.append(f"a row's keys in up to {kernel.key_parts} parts")
    yield "  tile", ", ".join(layout)
    yield (
        "  tiles",
        f"{tiles.full + tiles.masked:,} visited ({tiles.masked:,} of them at an edge), "
        f"{tiles.skipped:,} skipped",
    )
    if draw_map:
        yield "  map", _map_of(tiles, rows, columns)


def _map_of(tiles: _core.TileAccount, rows: str, columns: str) -> str:
    step = -(-tiles.across // _MAP_COLUMNS)
    lines = [f"{rows} down, {columns} across: # whole, + at an edge, . skipped"]
    if step > 1 or tiles.map_step > 1:
        lines.append(f"a mark stands for {tiles.map_step} x {step} tiles")

    def mark(walk: _core.TileWalk, first: int) -> str:
        visited = [x for x in range(first, min(first + step, tiles.across)) if walk.visits(x)]
        if not visited:
            return "."
        is_whole = len(visited) == min(step, tiles.across - first)
        return "#" if is_whole and not any(map(walk.masks, visited)) else "+"

    lines += ("".join(mark(walk, x) for x in range(0, tiles.across, step)) for walk in tiles.map)
    return "\n".join(lines)


def _totals(
    kernels: Sequence[_core.KernelAccount],
    useful: float,
    standard_bytes: int,
    ceilings: Ceilings | None,
) -> Iterator[_Line]:
    issued = sum(kernel.flops for kernel in kernels)
    distinct = sum(kernel.distinct_bytes for kernel in kernels)
    requested = sum(kernel.requested_bytes for kernel in kernels)
    yield "FLOPs", f"{_decimal(useful, 'FLOP')} useful, {_decimal(issued, 'FLOP')} in whole tiles"
    yield (
        "bytes",
        f"{_decimal(distinct, 'B')} to and from memory, if L2 serves every repeat\n"
        f"{_decimal(requested, 'B')} between L2 and the multiprocessors\n"
        f"{_decimal(standard_bytes, 'B')} at least for standard attention, "
        f"{figure(standard_bytes / distinct)} times the first",
    )
    if ceilings is None:
        yield "floor", "give --tflops and --bandwidth: this architecture's rates are not known"
        return
    times = {"arithmetic": useful / ceilings.flops, "memory": distinct / ceilings.bytes}
    slower, faster = sorted(times, key=times.__getitem__, reverse=True)
    yield (
        "floor",
        f"for these kernels {duration(times[slower])}, set by {slower}; "
        f"{faster} needs {duration(times[faster])}",
    )


def _decimal(count: float, unit: str) -> str:
    for power, prefix in ((15, "P"), (12, "T"), (9, "G"), (6, "M"), (3, "k")):
        if count >= 10**power:
            return f"{figure(count / 10**power)} {prefix}{unit}"
    return f"{count:.0f} {unit}"
