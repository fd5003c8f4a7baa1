"""Timers that repeat a contender's calls for one round: eagerly on a CPU, from a graph on a GPU."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from .passes import Pass

ROUNDS = 5
ROUND_SECONDS = 0.015
#: Before each round, so that no contender inherits a chip that the last one has heated.
REST_SECONDS = 0.040

# A graph holds enough short calls to hide its own launch.
_GRAPH_SECONDS = 0.002
_MOST_GRAPH_CALLS = 64


class Timer(Protocol):
    #: What the timed code produced.
    results: tuple[torch.Tensor, ...]

    def round(self) -> float:
        """Seconds a call, over about `ROUND_SECONDS`."""


class EagerTimer:
    def __init__(self, calls: Sequence[Pass]) -> None:
        self._calls = calls
        self.results = calls[-1]()

    def round(self) -> float:
        count, start = 0, time.perf_counter()
        while True:
            self._calls[count % len(self._calls)]()
            count += 1
            if (elapsed := time.perf_counter() - start) >= ROUND_SECONDS:
                return elapsed / count


def gpu_seconds(work: Callable[[], object], repeats: int = 1) -> float:
    start: Any = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
    end: Any = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
    start.record()
    for _ in range(repeats):
        work()
    end.record()
    end.synchronize()
    milliseconds: float = start.elapsed_time(end)
    return milliseconds / 1e3 / repeats


class GraphTimer:
    """The calls must be warm, and the current stream must not be the default one."""

    def __init__(self, calls: Sequence[Pass]) -> None:
        wanted = min(_GRAPH_SECONDS / gpu_seconds(calls[0]), _MOST_GRAPH_CALLS)
        # The graph holds only addresses; the calls keep the tensors behind them alive.
        self._calls = list(calls) * math.ceil(wanted / len(calls))
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, stream=torch.cuda.current_stream()):
            for call in self._calls[:-1]:
                call()
            self.results = self._calls[-1]()
        self._graph.replay()  # The first replay uploads the graph.
        for result in self.results:
            result.fill_(math.nan)  # An element that a replay leaves unwritten must show.
        self._replays = max(round(ROUND_SECONDS / gpu_seconds(self._graph.replay)), 1)

    def round(self) -> float:
        return gpu_seconds(self._graph.replay, self._replays) / len(self._calls)
