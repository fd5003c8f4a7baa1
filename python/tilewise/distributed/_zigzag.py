"""Which tokens a rank holds, and which of them see the keys of another rank.

A sequence is cut into two chunks for each rank, and a rank takes one from either end. Early queries
see few keys and late ones many, so every rank has the same causal work at every step.
"""

from itertools import product
from typing import NamedTuple

from tilewise._call import Window

UNBOUNDED: Window = (None, None)
_CAUSAL: Window = (None, 0)


class Chunk(NamedTuple):
    row: int  # where it starts in the rank's shard
    position: int  # and in the whole sequence
    length: int


class Piece(NamedTuple):
    """One call of the kernel, on rows of two shards."""

    queries: slice
    keys: slice
    window: Window = UNBOUNDED


def chunks_of(rank: int, ranks: int, shard_length: int) -> tuple[Chunk, Chunk]:
    length = shard_length // 2
    return Chunk(0, rank * length, length), Chunk(length, (2 * ranks - 1 - rank) * length, length)


def pieces_of(
    rank: int, owner: int, ranks: int, queries: int, keys: int, window: Window
) -> list[Piece]:
    """The calls in which the `queries` of `rank` see the `keys` of `owner`, each pair once."""
    in_own_order = window == _CAUSAL and rank == owner and queries == keys
    if window == UNBOUNDED or in_own_order:
        return [Piece(slice(0, queries), slice(0, keys), window)]
    left, right = (ranks * (queries + keys) if side is None else side for side in window)
    pieces = []
    for down, across in product(chunks_of(rank, ranks, queries), chunks_of(owner, ranks, keys)):
        diagonal = down.position + ranks * (keys - queries) - across.position
        if piece := _visible_piece(down, across, diagonal - left, diagonal + right):
            pieces.append(piece)
    return _joined(pieces)


def _visible_piece(down: Chunk, across: Chunk, low: int, high: int) -> Piece | None:
    """Query i of one chunk sees keys i + low to i + high of the other."""
    first_query, queries_end = max(-high, 0), min(across.length - low, down.length)
    first_key, keys_end = max(low, 0), min(down.length + high, across.length)
    if first_query >= queries_end or first_key >= keys_end:
        return None
    # The last query that is left sees the last key, so the kernel's diagonal is inside the window.
    diagonal = keys_end - queries_end
    left = diagonal - low if queries_end - 1 + low > first_key else None
    right = high - diagonal if first_query + high < keys_end - 1 else None
    return Piece(
        slice(down.row + first_query, down.row + queries_end),
        slice(across.row + first_key, across.row + keys_end),
        (left, right),
    )


def _joined(pieces: list[Piece]) -> list[Piece]:
    """Makes one call of unmasked pieces that fill a rectangle."""
    if not pieces or any(piece.window != UNBOUNDED for piece in pieces):
        return pieces
    queries, keys, _ = zip(*pieces, strict=True)
    whole = Piece(_hull(queries), _hull(keys))
    return [whole] if _area(whole) == sum(map(_area, pieces)) else pieces


def _hull(spans: tuple[slice, ...]) -> slice:
    return slice(min(span.start for span in spans), max(span.stop for span in spans))


def _area(piece: Piece) -> int:
    return int((piece.queries.stop - piece.queries.start) * (piece.keys.stop - piece.keys.start))
