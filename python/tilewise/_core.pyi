import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Final, final

from tilewise._call import (
    AppendInputs,
    ArrayLibrary,
    CacheOptions,
    Gradients,
    Inputs,
    Options,
    PagedInputs,
    PagedOptions,
    StepInputs,
)

__version__: str
WIDEST_HEAD: Final[int]

def attention(
    library: ArrayLibrary, inputs: Inputs, options: Options, wants_lse: bool, wants_state: bool, /
) -> tuple[Any, Any, Any]: ...
def attention_backward(
    library: ArrayLibrary,
    inputs: Inputs,
    options: Options,
    out: Any,
    state: Any,
    gradients: Gradients,
    deterministic: bool,
    /,
) -> None: ...
def merge(library: ArrayLibrary, arrays: tuple[Any, ...], /) -> tuple[Any, Any]: ...
def merge_backward(
    library: ArrayLibrary,
    part: tuple[Any, Any],
    result: tuple[Any, Any],
    d_result: tuple[Any, Any],
    /,
) -> tuple[Any, Any]: ...
def paged_attention(
    library: ArrayLibrary, inputs: PagedInputs, options: PagedOptions, wants_lse: bool, out: Any, /
) -> tuple[Any, Any]: ...
def check_paged_attention(
    library: ArrayLibrary, inputs: PagedInputs, options: PagedOptions, /
) -> None: ...
def append(
    library: ArrayLibrary, inputs: AppendInputs, interleaved: bool, queries_advance: bool, /
) -> Any: ...
def call_count() -> int: ...

class PoolFullError(RuntimeError): ...
class UnknownSequenceError(ValueError): ...

@final
class PagedStep:
    def attention(
        self,
        library: ArrayLibrary,
        layer: int,
        inputs: StepInputs,
        scoring: PagedOptions,
        window: int | None,
        interleaved: bool,
        value_dim: int,
        wants_lse: bool,
        /,
    ) -> tuple[Any, Any]: ...
    def write(self, library: ArrayLibrary, layer: int, k: Any, v: Any, /) -> None: ...
    def commit(self) -> None: ...

@final
class PagedKVCache:
    def __init__(
        self, library: ArrayLibrary, options: CacheOptions, address: int, size: int, /
    ) -> None: ...
    @staticmethod
    def page_bytes(library: ArrayLibrary, options: CacheOptions, /) -> int: ...
    def add(self, tokens: Sequence[int], namespace: str, /) -> int: ...
    def fork(self, sequence: int, /) -> int: ...
    def truncate(self, sequence: int, length: int, /) -> None: ...
    def free(self, sequence: int, /) -> None: ...
    def length(self, sequence: int, /) -> int: ...
    def block_table(self, sequence: int, /) -> list[int]: ...
    def stats(self) -> tuple[int, ...]: ...
    def fits(self, sequences: Any, tokens: Any, counts: Any, /) -> bool: ...
    def append(
        self, library: ArrayLibrary, pool: Any, sequences: Any, tokens: Any, counts: Any, /
    ) -> tuple[PagedStep, Any, int]: ...
    def refill(
        self, library: ArrayLibrary, step: PagedStep, sequences: Any, tokens: Any, counts: Any, /
    ) -> None: ...
    def fixed_step(
        self,
        library: ArrayLibrary,
        pool: Any,
        sequences: int,
        max_length: int,
        tokens: int,
        shared_prefixes: bool,
        /,
    ) -> tuple[PagedStep, Any, int]: ...

@final
class Scheduler:
    def __init__(self, cache: PagedKVCache, step_tokens: int, running_jobs: int, /) -> None: ...
    @property
    def max_length(self) -> int: ...
    def submit(self, tokens: Sequence[int], longest: int, /) -> int: ...
    def extend(self, job: int, token: int, /) -> None: ...
    def remove(self, job: int, /) -> bool: ...
    def plan(self) -> tuple[list[int], list[list[int]], list[int], list[int]]: ...
    def complete(self) -> None: ...
    def counts(self) -> tuple[int, int, int, int, int, int, int]: ...

@final
class Component:
    @property
    def backend(self) -> str: ...
    @property
    def name(self) -> str: ...
    @property
    def available(self) -> bool: ...
    @property
    def selected(self) -> bool: ...
    @property
    def detail(self) -> str: ...

@final
class KernelSet:
    def __init__(
        self,
        architecture: str,
        dtype_name: str,
        head_dim: int,
        value_dim: int,
        features: Sequence[str],
        page_size: int = 0,
    ) -> None: ...

@final
class CompiledKernel:
    @property
    def name(self) -> str: ...
    @property
    def log(self) -> str: ...
    @property
    def from_cache(self) -> bool: ...

@final
class Hardware:
    architecture: Final[int]
    multiprocessors: Final[int]
    l2_bytes: Final[int]
    shared_bytes: Final[int]

@final
class TileWalk:
    def visits(self, tile: int, /) -> bool: ...
    def masks(self, tile: int, /) -> bool: ...

@final
class TileAccount:
    rows: Final[int]
    columns: Final[int]
    rows_are_keys: Final[bool]
    packed_heads: Final[int]
    rows_left_out: Final[int]
    full: Final[int]
    masked: Final[int]
    skipped: Final[int]
    down: Final[int]
    across: Final[int]
    map_step: Final[int]
    map: Final[list[TileWalk]]

@final
class KernelAccount:
    name: Final[str]
    job: Final[str]
    requested_bytes: Final[float]
    distinct_bytes: Final[float]
    flops: Final[float]
    blocks: Final[int]
    threads: Final[int]
    shared_bytes: Final[int]
    key_parts: Final[int]
    tiles: Final[TileAccount]

@final
class Explanation:
    hardware: Final[Hardware]
    visible_pairs: Final[float]
    forward: Final[list[KernelAccount]]
    backward: Final[list[KernelAccount]]

def explain(
    kind: KernelSet,
    batch: int,
    lengths: tuple[int, int],
    heads: tuple[int, int],
    causal: bool,
    window: tuple[int | None, int | None],
    /,
) -> Explanation: ...
def components() -> list[Component]: ...
def kernel_names(kernels: KernelSet, /) -> list[str]: ...
def precompile(kernels: KernelSet, name: str, /) -> CompiledKernel: ...
def cache_folder() -> Path: ...
def add_nvrtc_folder(folder: str | os.PathLike[str], /) -> None: ...
