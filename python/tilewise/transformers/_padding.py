"""Finds a batch's real tokens, in the forms by which kernels skip the rest."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from tilewise._call import BLOCK_SIZE
from tilewise.transformers import _packing


class Spans(NamedTuple):
    """Where each row's one run of real tokens starts and ends. Both are (batch)."""

    starts: Tensor
    ends: Tensor


class Segments(NamedTuple):
    """The batch as packed sequences, three to a row: padding, real tokens, padding.

    Padding has a key length of 0, so nothing is computed for it and no token has to move.
    """

    q_offsets: Tensor
    k_offsets: Tensor
    key_lengths: Tensor
    # The same for a cache that is read in place, with each row as one page.
    pages: Tensor
    slots: Spans


@dataclass
class Padding:
    real_keys: Tensor  # (batch, keys)
    wanted_queries: Tensor | None  # (batch, queries); None if all must be computed
    # Each of these is None unless it says exactly which keys a real query sees.
    key_lengths: Tensor | None = None  # with the diagonal at the top left
    key_spans: Spans | None = None
    segments: Segments | None = None  # never for a single query
    _blocks: Tensor | None = field(default=None, repr=False)

    def blocks(self, queries: int) -> Tensor | None:
        """A block mask that hides the blocks of nothing but padding, if there can be any."""
        if self._blocks is not None:
            return self._blocks
        is_one_block = max(queries, self.real_keys.shape[1]) <= BLOCK_SIZE
        if is_one_block or (self.wanted_queries is None and self.key_lengths is not None):
            return None
        blocks = _any_in_block(self.real_keys)[:, None, None, :]
        if self.wanted_queries is None:
            blocks = blocks.expand(-1, 1, -(-queries // BLOCK_SIZE), -1)
        else:
            blocks = blocks & _any_in_block(self.wanted_queries)[:, None, :, None]
        if not torch.compiler.is_compiling():  # a graph's results need not outlive it
            self._blocks = blocks
        return blocks


def find(
    real_keys: Tensor,
    queries: int,
    shift: int | Tensor,
    has_diagonal: bool,
    is_self: bool,
    only_real_queries: bool,
) -> Padding | None:
    """Returns None if nothing is padding. Waits for the device once, if it may.

    With `is_self`, query i is the token of key `shift + i`, and is skipped if it lies before
    every real key. With `only_real_queries`, it is skipped whenever its key is padding.
    """
    keys = real_keys.shape[1]
    slots = torch.arange(max(queries, keys), device=real_keys.device)
    filled, wanted_queries = keys, None
    if is_self:
        filled = shift + queries  # type: ignore[assignment]
        real_keys = real_keys & (slots[:keys] < filled)
    has_begun = real_keys.cumsum(dim=1) > 0
    if is_self:
        wanted = real_keys if only_real_queries else has_begun
        wanted_queries = wanted[:, slots[:queries] + shift]
    padding = Padding(real_keys, wanted_queries)
    if not _packing.may_read(real_keys):
        return padding

    counts = real_keys.sum(dim=1)
    starts = (~has_begun).sum(dim=1)
    late_starts = (real_keys[:, 1:] > real_keys[:, :-1]).sum(dim=1)
    runs = late_starts + real_keys[:, :1].sum(dim=1)
    # Padded queries that are wanted leave a row as irregular as gaps do.
    ends_early = (counts > 0) & (starts + counts < filled)
    is_irregular = (runs > 1) | (ends_early & (is_self and not only_real_queries))
    facts = torch.stack([counts != filled, late_starts > 0, is_irregular]).any(dim=1)
    is_padded, starts_late, any_irregular = facts.tolist()
    if not is_padded:
        return None
    if not starts_late and (not has_diagonal or (isinstance(shift, int) and shift == 0)):
        padding.key_lengths = counts
    # Kernels put the diagonal through the last query and key, so both must lose the same padding.
    if any_irregular or (not is_self and (has_diagonal or padding.key_lengths is not None)):
        return padding

    ends = starts + counts
    if is_self:
        query_spans = Spans((starts - shift).clamp(0, queries), (ends - shift).clamp(0, queries))
        ends = ends.where(query_spans.ends > query_spans.starts, starts)
    else:
        query_spans = Spans(torch.zeros_like(starts), torch.full_like(ends, queries))
    padding.key_spans = Spans(starts, ends)
    if queries > 1:
        padding.segments = _segments(query_spans, queries, padding.key_spans, keys)
    return padding


def _segments(query_spans: Spans, queries: int, key_spans: Spans, keys: int) -> Segments:
    rows = torch.arange(len(key_spans.starts), device=key_spans.starts.device)

    def offsets(spans: Spans, length: int) -> Tensor:
        within_row = torch.stack([*spans, torch.full_like(rows, length)], dim=1)
        return torch.nn.functional.pad((within_row + length * rows[:, None]).flatten(), (1, 0))

    def between_zeros(values: Tensor) -> Tensor:
        return torch.nn.functional.pad(values[:, None], (1, 1)).flatten()

    slots = Spans(between_zeros(key_spans.starts), between_zeros(key_spans.ends))
    return Segments(
        offsets(query_spans, queries),
        offsets(key_spans, keys),
        slots.ends - slots.starts,
        between_zeros(rows)[:, None],
        slots,
    )


def _any_in_block(real: Tensor) -> Tensor:
    whole_blocks = torch.nn.functional.pad(real, (0, -real.shape[1] % BLOCK_SIZE))
    return whole_blocks.reshape(len(real), -1, BLOCK_SIZE).any(dim=2)
