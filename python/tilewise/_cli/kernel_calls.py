"""The kinds of call that the options of `tilewise precompile` and `explain` stand for."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from .. import _core
from .errors import CommandError

HALF_TYPES = ("float16", "bfloat16")
_FP8 = "float8_e4m3fn"
DTYPES = (*HALF_TYPES, "float32", _FP8)

_UNPAGED_FEATURES = ("bias", "mask", "block_mask", "dropout", "quantize")
_PAGED_FEATURES = ("float8", "tree_mask", "latent")
FEATURES = ("softcap", "alibi", "sinks", "tf32", *_UNPAGED_FEATURES, *_PAGED_FEATURES)

_WIDEST_IN_FP8 = 256


@dataclass(frozen=True)
class Call:
    dtype: str
    #: Of Q and K, and of V.
    dims: tuple[int, int]
    features: tuple[str, ...]
    #: 0 for no pages.
    page_size: int
    backward: bool

    def why_impossible(self) -> str | None:
        used, paged = self.features, self.page_size > 0
        misplaced = _UNPAGED_FEATURES if paged else (*_PAGED_FEATURES, "batch_invariant")
        if wrong := [name for name in used if name in misplaced]:
            return f"{wrong[0]} {'does not go with' if paged else 'needs'} --page-size"
        in_fp8 = self.dtype == _FP8 or "quantize" in used
        faults = {
            "tf32 needs --dtype float32": "tf32" in used and self.dtype != "float32",
            "quantize needs --dtype float16 or bfloat16": (
                "quantize" in used and self.dtype not in HALF_TYPES
            ),
            "latent needs a V no wider than K": "latent" in used and self.dims[1] > self.dims[0],
            f"FP8 takes head dimensions up to {_WIDEST_IN_FP8}": (
                in_fp8 and max(self.dims) > _WIDEST_IN_FP8
            ),
            f"head dimensions above {_core.WIDEST_HEAD} need --page-size": (
                not paged and max(self.dims) > _core.WIDEST_HEAD
            ),
            "deterministic needs the backward pass": "deterministic" in used and not self.backward,
            "FP8 has no backward pass": self.backward and in_fp8,
            "paged attention has no backward pass": self.backward and paged,
        }
        return next((fault for fault, applies in faults.items() if applies), None)

    def kernel_sets(self, architecture: str) -> list[_core.KernelSet]:
        used = [*self.features, "backward"] if self.backward else [*self.features]
        # FP8 tensors come with scales or without.
        forms = [used, [*used, "float8"]] if self.dtype == _FP8 else [used]
        return [
            _core.KernelSet(architecture, self.dtype, *self.dims, form, self.page_size)
            for form in forms
        ]


def possible_calls(
    dtypes: Sequence[str],
    dims: Sequence[tuple[int, int]],
    combinations: Sequence[tuple[str, ...]],
    page_sizes: Sequence[int],
    backward: bool,
) -> list[Call]:
    """Leaves out the mixtures that no call has, but refuses an option that none is left of."""
    mixtures = itertools.product(dtypes, dims, [(), *combinations], [0, *page_sizes])
    calls = [Call(*mixture, backward=False) for mixture in mixtures]
    if backward:
        calls += [replace(call, backward=True) for call in calls]

    options: list[Callable[[Call], str | None]] = [
        lambda call: f"--dim {call.dims[0]}:{call.dims[1]}",
        lambda call: f"--dtype {call.dtype}",
        lambda call: f"--features {','.join(call.features)}" if call.features else None,
        lambda call: "--backward" if call.backward else None,
    ]
    for option_of in options:
        for option in filter(None, dict.fromkeys(map(option_of, calls))):
            reasons = dict.fromkeys(c.why_impossible() for c in calls if option_of(c) == option)
            if None not in reasons:
                raise CommandError(f"no call uses {option}: {'; '.join(map(str, reasons))}")
    return [call for call in calls if call.why_impossible() is None]
