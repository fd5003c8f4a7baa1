"""What was measured, and the ratios that follow from it."""

import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from .case import ELEMENT_BYTES, Case

SUBJECT = "tilewise"
BASELINE = "standard"
FASTEST_PEER = "fastest peer"
FP8 = "fp8"
QUANTIZE = "quantize"
UNQUANTIZED = "unquantized"
#: The subject's other ways to run a paged case.
PAGED_FORMS = ("unpaged", "invariant", FP8, "cache")
#: None of these is a peer.
OURS = (SUBJECT, *PAGED_FORMS, QUANTIZE, UNQUANTIZED)


def cache_share(case: Case, name: str) -> float:
    """The size of a contender's cache over that of the case's."""
    return 1 / ELEMENT_BYTES[case.dtype] if name == FP8 else 1


@dataclass(frozen=True)
class Measured:
    round_seconds: tuple[float, ...]
    peak_bytes: int | None
    #: Of the output, or the largest of the gradients'.
    error: float
    #: Of dQ, dK and dV.
    gradient_errors: tuple[float, ...] = ()

    @property
    def seconds(self) -> float:
        return statistics.median(self.round_seconds)


@dataclass(frozen=True)
class Absent:
    status: Literal["out of memory", "unsupported", "failed"]
    reason: str


Outcome = Measured | Absent


@dataclass(frozen=True)
class CaseResult:
    case: Case
    outcomes: dict[str, Outcome]

    @property
    def measured(self) -> dict[str, Measured]:
        return {name: o for name, o in self.outcomes.items() if isinstance(o, Measured)}

    def rate(self, name: str) -> float:
        share = cache_share(self.case, name) if self.case.decode else 1
        return share * self.case.rate(self.measured[name].seconds)

    def share_of(self, read_bandwidth: float | None, name: str) -> float | None:
        return self.rate(name) / read_bandwidth if read_bandwidth and self.case.decode else None

    def speed_up(self, name: str, over: str) -> float | None:
        seconds = {contender: outcome.seconds for contender, outcome in self.measured.items()}
        if peers := [time for contender, time in seconds.items() if contender not in OURS]:
            seconds[FASTEST_PEER] = min(peers)
        return seconds[over] / seconds[name] if name in seconds and over in seconds else None

    def memory_saved(self, name: str) -> float | None:
        """The share of standard attention's peak memory that `name` does without."""
        peaks = {contender: outcome.peak_bytes for contender, outcome in self.measured.items()}
        own, standard = peaks.get(name), peaks.get(BASELINE)
        return 1 - own / standard if own is not None and standard else None


@dataclass(frozen=True)
class Summary:
    geometric_mean: float
    minimum: float
    cases: int


def summarise(results: Sequence[CaseResult], name: str, over: str) -> Summary | None:
    """The speed-up of `name` over `over`, across the cases that both ran."""
    ratios = [ratio for result in results if (ratio := result.speed_up(name, over)) is not None]
    return Summary(statistics.geometric_mean(ratios), min(ratios), len(ratios)) if ratios else None


def contender_names(results: Sequence[CaseResult]) -> list[str]:
    return list(dict.fromkeys(name for result in results for name in result.outcomes))


def summarise_peers(results: Sequence[CaseResult], subject: str = SUBJECT) -> dict[str, Summary]:
    peers = [name for name in contender_names(results) if name not in (SUBJECT, subject)]
    if len(set(peers) - {BASELINE, *OURS}) > 1:
        peers.append(FASTEST_PEER)
    return {peer: summary for peer in peers if (summary := summarise(results, subject, peer))}


def quantizing_pays_from(results: Sequence[CaseResult]) -> int | None:
    """The shortest length at which, and at all longer ones, it beats computing in 16 bits."""
    gains = [(r.case.length, r.speed_up(QUANTIZE, UNQUANTIZED) or 0) for r in results]
    last_loss = max((length for length, gain in gains if gain <= 1), default=0)
    return min((length for length, _ in gains if length > last_loss), default=None)


@dataclass
class Report:
    environment: dict[str, str]
    sections: dict[str, list[CaseResult]] = field(default_factory=dict)
    #: In GB/s. Measured only beside decode.
    read_bandwidth: float | None = None
    #: In TFLOP/s, by type.
    product_rates: dict[str, float] = field(default_factory=dict)

    def ceiling_of(self, case: Case) -> float | None:
        """In the unit of the case's rate."""
        if case.decode:
            return self.read_bandwidth
        return None if case.fp8 else self.product_rates.get(case.dtype)

    @property
    def results(self) -> list[CaseResult]:
        return [result for results in self.sections.values() for result in results]

    @property
    def heading(self) -> str:
        facts = self.environment.items()
        return ", ".join(value if name == "device" else f"{name} {value}" for name, value in facts)

    def as_json(self) -> dict[str, Any]:
        sections = [
            {
                "title": title,
                "cases": [_case_json(result, self.read_bandwidth) for result in results],
                "speed_up_over": _summaries_json(results, SUBJECT),
                "quantize_speed_up_over": _summaries_json(results, QUANTIZE),
            }
            for title, results in self.sections.items()
        ]
        return {
            "environment": self.environment,
            "read_bandwidth": self.read_bandwidth,
            "product_rates": self.product_rates,
            "sections": sections,
        }


def _summaries_json(results: Sequence[CaseResult], subject: str) -> dict[str, Any]:
    return {peer: asdict(summary) for peer, summary in summarise_peers(results, subject).items()}


def _case_json(result: CaseResult, read_bandwidth: float | None) -> dict[str, Any]:
    def outcome_json(name: str, outcome: Outcome) -> dict[str, Any]:
        if isinstance(outcome, Absent):
            return asdict(outcome)
        return {
            "status": "ok",
            "seconds": outcome.seconds,
            "rate": result.rate(name),
            "share_of_bandwidth": result.share_of(read_bandwidth, name),
            **asdict(outcome),
            "speed_up": result.speed_up(name, BASELINE),
            "memory_saved": result.memory_saved(name),
        }

    return {
        "label": result.case.label,
        **asdict(result.case),
        "rate_unit": result.case.rate_unit,
        "contenders": {name: outcome_json(name, o) for name, o in result.outcomes.items()},
    }
