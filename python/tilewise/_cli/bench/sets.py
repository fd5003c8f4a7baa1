"""What to measure: a sweep over lengths, or a named set that the project's figures refer to."""

import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from ..errors import CommandError
from .case import Case

PASSES = ("forward", "backward", "both")


@dataclass(frozen=True)
class CaseSet:
    #: Cases by title. Ratios are summarised over each section apart.
    sections: dict[str, list[Case]]
    #: The kind of device that the sizes suit, if only one.
    device: str | None = None
    #: One row a case, with rates only, in place of a table for each case.
    compact: bool = False
    #: Captured inputs give the case its shape, instead of being repeated to fill the set's.
    follows_inputs: bool = False

    @property
    def cases(self) -> list[Case]:
        return [case for cases in self.sections.values() for case in cases]

    def where(self, keep: Callable[[Case], bool]) -> "CaseSet":
        return self._with(lambda cases: filter(keep, cases))

    def in_dtype(self, dtype: str) -> "CaseSet":
        return self._with(lambda cases: dict.fromkeys(replace(c, dtype=dtype) for c in cases))

    def for_captured(self, tokens: int, heads: int, dim: int) -> "CaseSet":
        if not self.follows_inputs:
            return self.where(lambda case: case.dim == dim)
        # Causal, as in the model. A head a sequence, because the error's sample has few heads.
        case = replace(self.cases[0], batch=heads, length=tokens, heads=1, kv_heads=1, dim=dim)
        return replace(self, sections={"Captured inputs": [replace(case, causal=True)]})

    def in_pass(self, name: str) -> "CaseSet":
        """Determinism concerns only the backward pass, and decode, pages and FP8 have none."""
        sections = {}
        if name != "backward":
            sections.update(self.where(lambda case: not case.deterministic).sections)
        if name != "forward":
            trainable = self.where(lambda case: not (case.decode or case.paged or case.fp8))
            for title, cases in trainable.sections.items():
                sections[f"{title}, backward"] = [replace(case, backward=True) for case in cases]
        if not sections:
            first = self.cases[0]
            kind = "decode" if first.decode else "FP8" if first.fp8 else "paged attention"
            raise CommandError(f"--pass is '{name}', but {kind} has no backward pass")
        return replace(self, sections=sections)

    def _with(self, change: Callable[[list[Case]], Iterable[Case]]) -> "CaseSet":
        changed = {title: list(change(cases)) for title, cases in self.sections.items()}
        return replace(self, sections={title: cases for title, cases in changed.items() if cases})


@dataclass(frozen=True)
class Sweep:
    """One shape at several lengths. What is left out is chosen to suit the device."""

    batch: int | None = None
    lengths: list[int] | None = None
    heads: int | None = None
    kv_heads: int | None = None
    dim: int | None = None
    causal: bool = False

    def on(self, device: str) -> CaseSet:
        gpu = device == "cuda"
        heads = self.heads or (32 if gpu else 4)
        if heads % (kv_heads := self.kv_heads or heads):
            raise CommandError(f"--kv-heads is {kv_heads}, which does not divide {heads} heads")
        cases = [
            Case(
                batch=self.batch or 1,
                length=length,
                heads=heads,
                kv_heads=kv_heads,
                dim=self.dim or 128,
                dtype="float16" if gpu else "float32",
                causal=self.causal,
            )
            for length in self.lengths or ((2048, 8192, 32768) if gpu else (256, 1024, 4096))
        ]
        return CaseSet({"Length sweep": cases})


def _shape(batch: int, length: int, heads: int, dim: int, *, causal: bool = False) -> Case:
    return Case(
        batch=batch,
        length=length,
        heads=heads,
        kv_heads=heads,
        dim=dim,
        dtype="bfloat16",
        causal=causal,
    )


def _decode(batch: int, length: int) -> Case:
    return replace(_shape(batch, length, 32, 128), kv_heads=8, decode=True)


def _latent(batch: int, length: int, heads: int) -> Case:
    return replace(_shape(batch, length, heads, 576), kv_heads=1, decode=True, latent=512)


def _grid_row(length: int, dim: int, *, causal: bool = False) -> Case:
    return _shape(16384 // length, length, 2048 // dim, dim, causal=causal)


def _in_fp8(cases: Iterable[Case]) -> list[Case]:
    return [replace(case, fp8=True) for case in cases]


def _in_pages(*cases: Case) -> list[Case]:
    return [replace(case, page_size=16) for case in cases]


def _in_both_cpu_types(*cases: Case) -> list[Case]:
    return [replace(case, dtype=dtype) for dtype in ("float32", "bfloat16") for case in cases]


def _off_the_grid(count: int) -> list[Case]:
    """Shapes to check the planners on, and never to tune them on."""
    # Of the generator's methods, only `random` gives the same numbers in every Python.
    draw = random.Random(11).random
    cases = []
    for index in range(count):
        length = int(100 * 500 ** ((index + draw()) / count)) | 1
        kv_heads, group = 1 + int(6 * draw()), 1 + 2 * int(4 * draw())
        batch = int(2**18 * draw() / (length * kv_heads * group)) | 1
        dim = (64, 80, 96, 128, 192, 256)[index % 6]
        case = _shape(batch, length, kv_heads * group, dim, causal=draw() < 0.5)
        cases.append(replace(case, kv_heads=kv_heads))
    return cases


_GRID = [
    _grid_row(length, dim, causal=causal)
    for dim in (64, 128, 256)
    for causal in (False, True)
    for length in (1024, 4096, 16384)
] + [replace(_shape(2, 8192, 32, 128, causal=True), kv_heads=8)]

_FURTHER = [_shape(64, 1024, 16, 64), *(_shape(1, n, 32, 128) for n in (2048, 8192, 32768))]

_PACKED_LENGTHS = (733, 4096, 61, 1290, 16, 2207, 305, 148, 3001, 97, 512, 1779, 29, 951, 420, 739)

_VARIANTS = [
    replace(_shape(2, 8192, 16, 128, causal=True), window=1024),
    replace(_shape(2, 8192, 16, 128), bias=True),
    replace(_shape(16, 4096, 16, 128, causal=True), lengths=_PACKED_LENGTHS),
    replace(_shape(2, 8192, 16, 128, causal=True), dropout=0.1),
    replace(_shape(2, 8192, 16, 128, causal=True), deterministic=True),
]

_DECODE = [
    *(_decode(1, length) for length in (1024, 8192, 131072)),
    _decode(8, 2048),
    _decode(32, 4096),
    _decode(256, 1024),
    _decode(64, 16384),
    replace(_decode(64, 32768), lengths=(512,) * 63 + (32768,)),
]

_PAGED_DECODE = _in_pages(*_DECODE, replace(_decode(64, 8192 + 256), shared=8192))

_PAGED_PREFILL = _in_pages(
    replace(_shape(2, 8192, 32, 128, causal=True), kv_heads=8),
    _shape(4, 4096, 16, 128, causal=True),
    _shape(16, 1024, 16, 128, causal=True),
    _shape(4, 4096, 32, 64, causal=True),
    _shape(4, 4096, 8, 256, causal=True),
    replace(_shape(16, 4096, 16, 128, causal=True), lengths=_PACKED_LENGTHS),
)

_CPU = _in_both_cpu_types(
    _shape(8, 512, 12, 64),
    _shape(1, 1024, 12, 64, causal=True),
    _shape(1, 4096, 8, 128, causal=True),
)

_CPU_SHAPES = [
    replace(case, dtype="float32")
    for case in (
        _shape(32, 64, 12, 64),
        _shape(32, 128, 12, 64),
        _shape(8, 197, 12, 64),
        _shape(1, 1500, 6, 64),
        _shape(1, 1024, 1, 256),
        replace(_shape(2, 512, 12, 64), bias=True),
        replace(_shape(64, 49, 3, 32), bias=True),
    )
]

_CPU_LONE_DECODE = [
    *(replace(_shape(1, keys, 12, 64), dtype="float32", decode=True) for keys in (128, 1024)),
    *_in_both_cpu_types(_decode(1, 4096)),
]

_ACCURACY = [replace(_shape(1, 4096, 4, 128), outliers=outliers) for outliers in (False, True)]

_FP8 = _in_fp8(_grid_row(16384, dim, causal=on) for dim in (128, 256) for on in (False, True))

_FP8_LENGTHS = {
    f"FP8 by length at d{dim}": _in_fp8(_grid_row(512 << step, dim) for step in range(6))
    for dim in (128, 256)
}

_FP32 = [
    replace(_grid_row(length, dim, causal=causal), dtype="float32")
    for dim in (64, 128, 256)
    for length, causal in ((1024, False), (4096, False), (4096, True))
]

_LATENT = _in_pages(
    _latent(64, 4096, 16), _latent(256, 1024, 16), _latent(4, 32768, 16), _latent(64, 4096, 128)
)

SETS = {
    "dense": CaseSet(
        {"Dense grid": _GRID, "Further shapes": _FURTHER, "Variants": _VARIANTS},
        device="cuda",
        compact=True,
    ),
    "grid": CaseSet({"Dense grid": _GRID}, device="cuda", compact=True),
    "random": CaseSet({"Off the grid": _off_the_grid(20)}, device="cuda", compact=True),
    "decode": CaseSet({"Decode": _DECODE}, device="cuda", compact=True),
    "cpu": CaseSet(
        {"CPU cases": _CPU, "CPU decode": _in_both_cpu_types(_decode(8, 8192))},
        device="cpu",
        compact=True,
    ),
    "cpu-shapes": CaseSet(
        {"Other CPU shapes": _CPU_SHAPES, "CPU decode of one sequence": _CPU_LONE_DECODE},
        device="cpu",
        compact=True,
    ),
    "paged-decode": CaseSet({"Paged decode": _PAGED_DECODE}, device="cuda"),
    "paged-prefill": CaseSet({"Paged prefill": _PAGED_PREFILL}, device="cuda"),
    "paged-cpu": CaseSet(
        {
            "Paged CPU decode": _in_pages(*_in_both_cpu_types(_decode(8, 8192))),
            "Paged CPU prefill": _in_pages(*(case for case in _CPU if case.causal)),
        },
        device="cpu",
    ),
    "accuracy": CaseSet({"Accuracy": _ACCURACY}),
    "fp32": CaseSet({"FP32": _FP32}, device="cuda", compact=True),
    "fp8": CaseSet({"FP8": _FP8}, device="cuda", compact=True),
    "fp8-lengths": CaseSet(_FP8_LENGTHS, device="cuda", compact=True),
    "fp8-accuracy": CaseSet({"FP8 accuracy": _in_fp8(_ACCURACY)}, follows_inputs=True),
    "latent": CaseSet({"Latent decode": _LATENT}, device="cuda"),
}
