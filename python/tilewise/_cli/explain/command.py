"""`tilewise explain`: its options."""

import math
import re
from typing import Annotated

import typer

from ... import _core
from .. import terminal
from ..bench.sets import PASSES
from ..errors import CommandError
from ..kernel_calls import DTYPES, FEATURES, Call
from ..options import comma_list, count_option, head_and_value_dim, one_of
from .costs import Shape, ceilings_of
from .report import print_explanation

# What a block mask or a tree hides is not known from shapes.
_FEATURES = (
    *(name for name in FEATURES if name not in ("block_mask", "tree_mask")),
    "deterministic",
    "batch_invariant",
)
# Those whose shared memory is known.
_ARCHITECTURES = [f"sm_{x}" for x in (80, 86, 87, 88, 89, 90, "90a", 100, 101, 103, 110, 120, 121)]


def explain(
    length: Annotated[int, count_option("Keys in a sequence.")],
    arch: Annotated[
        str | None,
        typer.Option(help="An architecture from sm_80 to sm_121. Default: the first GPU's."),
    ] = None,
    queries: Annotated[
        int | None, count_option("Queries in a sequence; 1 for decode. Default: --length.")
    ] = None,
    batch: Annotated[int, count_option("Sequences.")] = 1,
    heads: Annotated[int, count_option("Query heads.")] = 32,
    kv_heads: Annotated[int | None, count_option("Key and value heads. Default: --heads.")] = None,
    dim: Annotated[
        str, typer.Option(help="The head dimension; 192:128 gives V one of its own.")
    ] = "128",
    dtype: Annotated[str, typer.Option(help=f"{', '.join(DTYPES)}.")] = "bfloat16",
    causal: Annotated[bool, typer.Option("--causal", help="Hide later keys.")] = False,
    window: Annotated[
        str | None,
        typer.Option(help="Visible keys before the diagonal; 256:64 bounds those after it too."),
    ] = None,
    features: Annotated[
        list[str] | None, typer.Option(help=f"Any of {', '.join(_FEATURES)}.")
    ] = None,
    page_size: Annotated[int | None, count_option("Read the keys from pages of this size.")] = None,
    pass_name: Annotated[str, typer.Option("--pass", help=f"{', '.join(PASSES)}.")] = "forward",
    draw_map: Annotated[bool, typer.Option("--map", help="Draw one head's tiles.")] = False,
    tflops: Annotated[
        float | None, typer.Option(help="The card's rate in this type. Default: a typical card's.")
    ] = None,
    bandwidth: Annotated[
        float | None, typer.Option(help="The card's memory, in GB/s. Default: a typical card's.")
    ] = None,
) -> None:
    """Show the kernels, tiles, FLOPs and bytes of a call on a GPU. With --arch, it needs none."""
    for option, rate in (("--tflops", tflops), ("--bandwidth", bandwidth)):
        if rate is not None and not 0 < rate < math.inf:
            raise CommandError(f"{option} is {rate}; expected a positive number")
    used = comma_list(",".join(features)) if features else ()
    call = Call(
        one_of("--dtype", dtype, DTYPES),
        head_and_value_dim(dim),
        tuple(one_of("--features", name, _FEATURES) for name in used),
        page_size or 0,
        backward=one_of("--pass", pass_name, PASSES) != "forward",
    )
    if reason := call.why_impossible():
        raise CommandError(reason)
    if arch is not None:
        one_of("--arch", arch, _ARCHITECTURES)
    shape = Shape(batch, (queries or length, length), (heads, kv_heads or heads), call)
    kind = call.kernel_sets(arch or "")[0]
    try:
        found = _core.explain(kind, batch, shape.lengths, shape.heads, causal, _sides(window))
    except (TypeError, ValueError) as error:
        raise CommandError(str(error)) from error
    except RuntimeError as error:
        raise CommandError(
            f"give --arch, such as sm_90, since no GPU can be used: {error}"
        ) from error
    passes = {"forward": found.forward, "backward": found.backward}
    shown = {name: kernels for name, kernels in passes.items() if pass_name in (name, "both")}
    ceilings = ceilings_of(found.hardware.architecture, call, tflops, bandwidth)
    print_explanation(terminal.output(), shape, found, shown, ceilings, draw_map, arch is None)


def _sides(window: str | None) -> tuple[int | None, int | None]:
    if window is None:
        return None, None
    sides = re.fullmatch(r"(?=.*\d)(\d{0,18})(?::(\d{0,18}))?", window.strip())
    if sides is None:
        raise CommandError(f"--window is '{window}'; expected LEFT, LEFT:RIGHT or :RIGHT, in keys")
    left, right = (int(side) if side else None for side in sides.groups())
    return left, right
