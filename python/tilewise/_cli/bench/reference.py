"""Attention and its gradients in float64 on a sample, to measure each contender's error against."""

import itertools
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from .case import Case
from .inputs import Inputs

_MOST_SEQUENCES = 16
_MOST_KV_HEADS = 4
_FEWEST_ROWS = 16
_MOST_WHOLE_HEADS = 8
_SCORE_BUDGET = {"cpu": 2**23, "cuda": 2**27}


class WrongResultError(Exception):
    pass


@dataclass(frozen=True)
class _Sample:
    """Some queries of one sequence, in all the heads that share one head of K and V."""

    sequence: int
    kv_head: int
    heads: slice
    rows: torch.Tensor


def _choose(count: int, most: int, rng: random.Random) -> list[int]:
    """Always holds the first and last index, where kernels most often go wrong."""
    if count <= most:
        return list(range(count))
    return [0, *sorted(rng.sample(range(1, count - 1), most - 2)), count - 1]


def _samples(case: Case, device: torch.device) -> list[_Sample]:
    rng = random.Random(0)
    group = case.heads // case.kv_heads
    affordable_rows = _SCORE_BUDGET[device.type] // (group * case.length)
    if case.backward:  # A row of dK or dV depends on every query.
        most = min(max(affordable_rows // case.length, 2), _MOST_WHOLE_HEADS)
        units = [divmod(i, case.kv_heads) for i in _choose(case.batch * case.kv_heads, most, rng)]
        most_rows = case.length
    else:
        units = [
            (sequence, kv_head)
            for sequence in _choose(case.batch, _MOST_SEQUENCES, rng)
            for kv_head in _choose(case.kv_heads, _MOST_KV_HEADS, rng)
        ]
        most_rows = max(affordable_rows // len(units), _FEWEST_ROWS)
    samples = []
    for sequence, kv_head in units:
        queries = 1 if case.decode else case.key_counts[sequence]
        rows = torch.tensor(_choose(queries, most_rows, rng), device=device)
        heads = slice(kv_head * group, (kv_head + 1) * group)
        samples.append(_Sample(sequence, kv_head, heads, rows))
    return samples


class Reference:
    """With dropout, `forward` must run the contender with the same mask on any inputs."""

    def __init__(
        self, case: Case, inputs: Inputs, forward: Callable[[Inputs], torch.Tensor] | None = None
    ) -> None:
        self._case = case
        self._inputs = inputs
        self._starts = [0, *itertools.accumulate(case.key_counts)]
        self._samples = _samples(case, inputs.q.device)
        masks = [None] * len(self._samples) if forward is None else self._dropout_masks(forward)
        solve = self._gradients if case.backward else self._output
        solved = [solve(sample, kept) for sample, kept in zip(self._samples, masks, strict=True)]
        self._expected = [torch.cat([x.flatten() for x in xs]) for xs in zip(*solved, strict=True)]

    def errors(self, results: Sequence[torch.Tensor]) -> list[float]:
        """‖result - float64‖ / ‖float64‖ over the sample: of the output, or of dQ, dK and dV."""
        errors = []
        parts = self._queries, self._keys, self._keys
        for result, expected, part in zip(results, self._expected, parts, strict=False):
            actual = torch.cat([part(result, sample).flatten() for sample in self._samples])
            errors.append(float((actual - expected).norm()) / (float(expected.norm()) or 1.0))
        return errors

    def _sequence(self, tensor: torch.Tensor, index: int) -> torch.Tensor:
        if self._case.packed:
            return tensor[self._starts[index] : self._starts[index + 1]]
        return tensor[index, : self._case.key_counts[index]]

    def _queries(self, tensor: torch.Tensor, sample: _Sample) -> torch.Tensor:
        return self._sequence(tensor, sample.sequence)[sample.rows, sample.heads].double()

    def _keys(self, tensor: torch.Tensor, sample: _Sample) -> torch.Tensor:
        return self._sequence(tensor, sample.sequence)[:, sample.kv_head].double()

    def _hidden(self, rows: torch.Tensor, keys: int) -> torch.Tensor:
        behind = rows.view(-1, 1, 1) - torch.arange(keys, device=rows.device)
        if not self._case.causal:
            return torch.zeros_like(behind, dtype=torch.bool)
        return (behind < 0) | (behind > (keys if self._case.window is None else self._case.window))

    def _attend(
        self, sample: _Sample, qkv: Sequence[torch.Tensor], kept: torch.Tensor | None
    ) -> torch.Tensor:
        q, k, v = qkv
        scores = q @ k.T / math.sqrt(self._case.dim)
        if self._inputs.bias is not None:
            scores = scores + self._inputs.bias[0, sample.heads][:, sample.rows].transpose(0, 1)
        weights = scores.masked_fill(self._hidden(sample.rows, len(k)), -math.inf).softmax(-1)
        return (weights if kept is None else weights * kept / (1 - self._case.dropout)) @ v

    def _operands(self, sample: _Sample) -> list[torch.Tensor]:
        q, k, v = self._inputs.qkv
        return [self._queries(q, sample), self._keys(k, sample), self._keys(v, sample)]

    def _output(self, sample: _Sample, kept: torch.Tensor | None) -> list[torch.Tensor]:
        return [self._attend(sample, self._operands(sample), kept)]

    def _gradients(self, sample: _Sample, kept: torch.Tensor | None) -> list[torch.Tensor]:
        assert self._inputs.d_out is not None
        q, k, v = leaves = [x.requires_grad_() for x in self._operands(sample)]
        totals = [torch.zeros_like(x) for x in leaves]
        affordable_rows = _SCORE_BUDGET[q.device.type] // (q.shape[1] * len(k))
        for rows in sample.rows.split(max(affordable_rows, 1)):  # type: ignore[no-untyped-call]
            part = replace(sample, rows=rows)
            out = self._attend(part, (q[rows], k, v), None if kept is None else kept[rows])
            shares = torch.autograd.grad(out, leaves, self._queries(self._inputs.d_out, part))
            totals = [total + share for total, share in zip(totals, shares, strict=True)]
        return totals

    def _dropout_masks(self, forward: Callable[[Inputs], torch.Tensor]) -> list[torch.Tensor]:
        """Where V holds the identity matrix, the output shows which of those keys were kept."""
        case, inputs = self._case, self._inputs
        probe = replace(inputs, q=torch.zeros_like(inputs.q), v=torch.empty_like(inputs.v))
        strips: list[list[torch.Tensor]] = [[] for _ in self._samples]
        for first in range(0, case.length, case.dim):
            probe.v.zero_()
            for sample in self._samples:
                values = self._sequence(probe.v, sample.sequence)[first:, sample.kv_head]
                values.diagonal().fill_(1)
            out = forward(probe)
            for sample, strip in zip(self._samples, strips, strict=True):
                strip.append(self._queries(out, sample) != 0)
        masks, dropped, visible = [], 0, 0
        for sample, strip in zip(self._samples, strips, strict=True):
            keys = case.key_counts[sample.sequence]
            masks.append(kept := torch.cat(strip, -1)[..., :keys])
            shown = ~self._hidden(sample.rows, keys).expand_as(kept)
            dropped, visible = dropped + int((shown & ~kept).sum()), visible + int(shown.sum())
        # Loose, because libraries round the probability.
        if abs(dropped / visible - case.dropout) > case.dropout / 2:
            raise WrongResultError(f"it drops {dropped / visible:.1%} of the weights")
        return masks
