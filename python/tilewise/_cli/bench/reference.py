"""Attention in float64 on a sample of rows, to measure each contender's error against."""

import itertools
import math
import random

import torch

from .case import Case
from .inputs import Inputs

_MOST_SEQUENCES = 16
_MOST_KV_HEADS = 4
_FEWEST_ROWS = 16
_SCORE_BUDGET = {"cpu": 2**23, "cuda": 2**27}


def _sample(count: int, most: int, rng: random.Random) -> list[int]:
    """Always holds the first and last index, where kernels most often go wrong."""
    if count <= most:
        return list(range(count))
    return [0, *sorted(rng.sample(range(1, count - 1), most - 2)), count - 1]


class Reference:
    def __init__(self, case: Case, inputs: Inputs) -> None:
        self._case = case
        self._starts = [0, *itertools.accumulate(case.key_counts)]
        self._samples: list[tuple[int, torch.Tensor, slice]] = []
        rng = random.Random(0)
        device = inputs.q.device
        group = case.heads // case.kv_heads
        units = [
            (sequence, kv_head)
            for sequence in _sample(case.batch, _MOST_SEQUENCES, rng)
            for kv_head in _sample(case.kv_heads, _MOST_KV_HEADS, rng)
        ]
        most_rows = _SCORE_BUDGET[device.type] // (len(units) * group * case.length)
        expected = []
        for sequence, kv_head in units:
            queries = 1 if case.decode else case.key_counts[sequence]
            rows = torch.tensor(_sample(queries, max(most_rows, _FEWEST_ROWS), rng), device=device)
            heads = slice(kv_head * group, (kv_head + 1) * group)
            self._samples.append((sequence, rows, heads))
            expected.append(self._attend(inputs, sequence, rows, heads, kv_head).flatten())
        self._expected = torch.cat(expected)

    def error(self, output: torch.Tensor) -> float:
        """‖output - float64‖ / ‖float64‖ over the sampled rows."""
        actual = torch.cat(
            [self._sequence(output, s)[rows, heads].flatten() for s, rows, heads in self._samples]
        )
        difference = float((actual.double() - self._expected).norm())
        return difference / (float(self._expected.norm()) or 1.0)

    def _sequence(self, tensor: torch.Tensor, index: int) -> torch.Tensor:
        if self._case.packed:
            return tensor[self._starts[index] : self._starts[index + 1]]
        return tensor[index, : self._case.key_counts[index]]

    def _attend(
        self, inputs: Inputs, sequence: int, rows: torch.Tensor, heads: slice, kv_head: int
    ) -> torch.Tensor:
        case = self._case
        q = self._sequence(inputs.q, sequence)[rows, heads].double()
        k, v = (self._sequence(x, sequence)[:, kv_head].double() for x in (inputs.k, inputs.v))
        scores = q @ k.T / math.sqrt(case.dim)
        if inputs.bias is not None:
            scores += inputs.bias[0, heads][:, rows].transpose(0, 1)
        if case.causal:
            behind = rows.view(-1, 1, 1) - torch.arange(len(k), device=k.device)
            scores.masked_fill_(behind < 0, -math.inf)
            if case.window is not None:
                scores.masked_fill_(behind > case.window, -math.inf)
        return scores.softmax(-1) @ v
