"""`tilewise precompile`"""

import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Annotated

import typer

from .. import _core
from . import terminal
from .errors import CommandError
from .kernel_calls import DTYPES, FEATURES, HALF_TYPES, possible_calls
from .options import comma_list, head_and_value_dim, one_of, positive_integers


def precompile(
    arch: Annotated[str, typer.Option(help="The GPU architecture: sm_80 or a later one.")],
    dtype: Annotated[str, typer.Option(help=f"Element types: {', '.join(DTYPES)}.")] = ",".join(
        HALF_TYPES
    ),
    dim: Annotated[
        str, typer.Option(help="Head dimensions; 192:128 gives V a dimension of its own.")
    ] = "64,128,256",
    features: Annotated[
        list[str] | None,
        typer.Option(
            help=f"Also compile for calls that use these together: {', '.join(FEATURES)}. "
            "Repeat for each combination."
        ),
    ] = None,
    backward: Annotated[
        bool, typer.Option("--backward", help="Also compile the backward pass, for training.")
    ] = False,
    page_size: Annotated[
        str | None, typer.Option(help="Also compile for paged caches with these page sizes.")
    ] = None,
) -> None:
    """Compile GPU kernels into the cache ahead of their first use. Needs no GPU."""
    dtypes = [one_of("--dtype", name, DTYPES) for name in comma_list(dtype)]
    dims = [head_and_value_dim(entry) for entry in comma_list(dim)]
    combinations = [
        tuple(one_of("--features", name, FEATURES) for name in comma_list(text))
        for text in features or []
    ]
    page_sizes = [] if page_size is None else positive_integers("--page-size", page_size)
    calls = possible_calls(dtypes, dims, combinations, page_sizes, backward)
    start = time.perf_counter()
    try:
        kernels = {}
        for call in calls:
            for kernel_set in call.kernel_sets(arch):
                kernels.update(dict.fromkeys(_core.kernel_names(kernel_set), kernel_set))
        folder = _writable_cache()
        cached = _compile(kernels)
    except (RuntimeError, TypeError, ValueError) as error:
        raise CommandError(str(error)) from error
    print(
        f"{len(kernels)} kernels for {arch} are in {folder}: {len(kernels) - cached} compiled, "
        f"{cached} already there ({time.perf_counter() - start:.1f} s)"
    )


def _writable_cache() -> Path:
    """The library shrugs off a cache that it cannot write; here writing it is the whole job."""
    folder = Path(_core.cache_folder())
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise CommandError(
            f"cannot write the kernel cache {folder}: {error.strerror}; "
            "set TILEWISE_CACHE_DIR to another folder"
        ) from error
    return folder


def _compile(kernels: dict[str, _core.KernelSet]) -> int:
    """Returns how many were in the cache already."""
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
    try:
        jobs = [pool.submit(_core.precompile, members, name) for name, members in kernels.items()]
        with terminal.progress() as progress:
            task = progress.add_task("compiling", total=len(jobs))
            for job in as_completed(jobs):
                progress.update(task, advance=1, description=job.result().name, refresh=True)
    finally:
        pool.shutdown(cancel_futures=True)
    return sum(job.result().from_cache for job in jobs)
