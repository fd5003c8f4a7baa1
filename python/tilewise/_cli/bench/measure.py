"""Runs the contenders on one case. Whatever goes wrong with one becomes its outcome."""

import contextlib
import functools
import gc
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch

from . import memory, timing
from .case import Case
from .contenders import Contender, UnsupportedError
from .inputs import Activations, Inputs, make_inputs
from .passes import Passes, with_fixed_mask
from .reference import Reference, WrongResultError
from .results import Absent, CaseResult, Measured, Outcome, cache_share

# Decode is bound by memory, so its calls rotate over this many times the bytes that L2 holds.
_L2_MULTIPLE = 4
_MOST_CACHES = 256
# Far beyond any rounding. A wrong answer must earn no speed-up.
_WRONG_ERROR = 0.25


@dataclass
class _Entrant:
    contender: Contender
    timer: timing.Timer
    peak_bytes: int | None
    errors: list[float]
    round_seconds: list[float] = field(default_factory=list)


def measure(
    case: Case,
    contenders: Sequence[Contender],
    device: torch.device,
    *,
    activations: Activations | None = None,
    rounds: int = timing.ROUNDS,
    inspect: Callable[[str, Sequence[torch.Tensor]], None] = lambda name, results: None,
) -> CaseResult:
    """`inspect` is shown each contender's name and whole output or gradients, in order."""
    outcomes: dict[str, Outcome] = {}

    @contextlib.contextmanager
    def guard(*affected: Contender) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Peers raise anything, and the other rows are still wanted.
            for contender in affected:
                outcomes.setdefault(contender.name, _absent(error))

    def compete() -> None:
        memory.require(case.input_bytes + case.result_bytes, device)
        inputs = make_inputs(case, device, activations)
        reference = None if case.dropout else Reference(case, inputs)
        copies = _caches(case, contenders, device) - 1
        rotation = [inputs, *(inputs.with_own_cache() for _ in range(copies))]
        entrants = []
        for contender in contenders:
            with guard(contender), contender.context(case):
                entrants.append(_enter(contender, case, rotation, reference))
                inspect(contender.name, entrants[-1].timer.results)
        for entrant in entrants * rounds:
            if entrant.contender.name not in outcomes:
                with guard(entrant.contender), entrant.contender.context(case):
                    time.sleep(timing.REST_SECONDS)
                    entrant.round_seconds.append(entrant.timer.round())
        for entrant in entrants:
            measured = Measured(
                tuple(entrant.round_seconds),
                entrant.peak_bytes,
                max(entrant.errors),
                tuple(entrant.errors) if case.backward else (),
            )
            outcomes.setdefault(entrant.contender.name, measured)

    with _collecting_garbage_afterwards(), guard(*contenders), working_on(device):
        compete()
    return CaseResult(case, {contender.name: outcomes[contender.name] for contender in contenders})


def _enter(
    contender: Contender, case: Case, rotation: Sequence[Inputs], reference: Reference | None
) -> _Entrant:
    if lacking := contender.lacks(case):
        raise UnsupportedError(f"takes no {lacking}")
    device = rotation[0].q.device
    # The checked results are held while the timed calls make theirs.
    memory.require(2 * case.result_bytes + contender.extra_bytes(case), device)
    passes = [Passes(contender, case, inputs) for inputs in rotation]
    passes[0].whole()  # Compiles, plans and loads whatever the contender needs.
    peak_bytes = memory.peak_bytes(passes[0].whole, device)
    if reference is None:  # Each contender has a dropout mask of its own.
        reference = Reference(
            case, rotation[0], lambda probe: with_fixed_mask(Passes(contender, case, probe).forward)
        )
    # Each timed forward call draws a new mask, so another call's output is compared.
    fixed = (with_fixed_mask(passes[0].forward),) if case.dropout and not case.backward else None
    calls = [each.timed() for each in passes]
    timer = timing.GraphTimer(calls) if device.type == "cuda" else timing.EagerTimer(calls)
    errors = reference.errors(fixed or timer.results)
    names = ("dQ", "dK", "dV") if case.backward else ("the output",)
    for name, result, error in zip(names, timer.results, errors, strict=True):
        if not result.isfinite().all():
            raise WrongResultError(f"{name} has NaN, infinite or unwritten elements")
        if not error <= _WRONG_ERROR:
            raise WrongResultError(f"{name} is wrong, with an error of {error:.1e}")
    if case.deterministic and not all(map(torch.equal, timer.results, calls[0]())):
        raise WrongResultError("two runs gave different gradients")
    return _Entrant(contender, timer, peak_bytes, errors)


def _absent(error: Exception) -> Absent:
    reason = str(error).strip().partition("\n")[0]
    if isinstance(error, UnsupportedError):
        return Absent("unsupported", reason)
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return Absent("out of memory", ". ".join(reason.split(". ")[:2]))
    if isinstance(error, WrongResultError):
        return Absent("failed", reason)
    return Absent("failed", f"{type(error).__name__}: {reason}")


def _caches(case: Case, contenders: Sequence[Contender], device: torch.device) -> int:
    if not case.decode or device.type != "cuda":
        return 1
    l2_bytes: int = torch.cuda.get_device_properties(device).L2_cache_size
    smallest = case.kv_bytes * min(cache_share(case, contender.name) for contender in contenders)
    return min(math.ceil(_L2_MULTIPLE * l2_bytes / smallest), _MOST_CACHES)


@contextlib.contextmanager
def _collecting_garbage_afterwards() -> Iterator[None]:
    """A collection would spoil a round, or a capture if it destroyed an earlier case's graph."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.collect(0)  # Everything made meanwhile is still young, so this is enough, and quick.
        if was_enabled:
            gc.enable()


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


@contextlib.contextmanager
def working_on(device: torch.device) -> Iterator[None]:
    if device.type != "cuda":
        yield
        return
    # The default stream cannot be captured, and libraries keep workspaces for each stream.
    with torch.cuda.device(device), torch.cuda.stream(_side_stream(device)):
        yield
