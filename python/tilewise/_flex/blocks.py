"""Turns the index lists of PyTorch's BlockMask into boolean blocks, without reading them back."""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from tilewise._torch_autograd import is_eager

# PyTorch's BlockMask of one such block fits any lengths.
_UNBOUNDED_BLOCK = 2**30


class Blocks(NamedTuple):
    listed: Tensor | None = None
    full: Tensor | None = None


class _Conversion(NamedTuple):
    lists: list[Tensor]  # held, so that no other tensor takes an id in `key`
    key: tuple[Any, ...]
    blocks: Blocks


_conversions: WeakKeyDictionary[Any, _Conversion] = WeakKeyDictionary()


def blocks_of(block_mask: Any, query: Tensor, keys: int) -> Blocks:
    _check(block_mask, query, keys)
    lists = [block_mask.kv_num_blocks, block_mask.kv_indices]
    if block_mask.full_kv_num_blocks is not None:
        lists += [block_mask.full_kv_num_blocks, block_mask.full_kv_indices]
    rows = _block_count(query.shape[2], block_mask.BLOCK_SIZE[0])
    columns = _block_count(keys, block_mask.BLOCK_SIZE[1])
    if not (is_eager(query) and _changes_would_show(lists)):
        return _convert(lists, rows, columns)

    stream = torch.cuda.current_stream(query.device) if query.is_cuda else None
    versions = [(id(tensor), tensor._version) for tensor in lists]
    key = (versions, rows, columns, stream, torch.is_inference_mode_enabled())
    conversion = _conversions.get(block_mask)
    if conversion is None or conversion.key != key:
        conversion = _Conversion(lists, key, _convert(lists, rows, columns))
        _conversions[block_mask] = conversion
    return conversion.blocks


def _block_count(tokens: int, block: int) -> int:
    return (tokens + block - 1) // block


def _changes_would_show(lists: list[Tensor]) -> bool:
    # Inference tensors have no version, and a CUDA graph's replays do not come back to look.
    if lists[0].is_cuda and torch.cuda.is_current_stream_capturing():
        return False
    return not any(tensor.is_inference() for tensor in lists)


def _check(block_mask: Any, query: Tensor, keys: int) -> None:
    from torch.nn.attention.flex_attention import BlockMask

    if not isinstance(block_mask, BlockMask):
        raise TypeError(
            f"block_mask is a {type(block_mask).__name__}; it must be PyTorch's BlockMask. "
            "tilewise.attention takes a boolean tensor of blocks."
        )
    batch, heads, queries, _ = query.shape
    indices, (block_queries, block_keys) = block_mask.kv_indices, block_mask.BLOCK_SIZE
    made_queries, made_keys = block_mask.seq_lengths
    is_unbounded = block_queries == _UNBOUNDED_BLOCK and block_keys == _UNBOUNDED_BLOCK
    if not is_unbounded and (made_queries != queries or made_keys != keys):
        raise ValueError(
            f"block_mask was made for {made_queries} queries and {made_keys} keys; "
            f"expected {queries} and {keys}"
        )
    *outer, own_batch, own_heads, own_rows, _ = (1, 1, *indices.shape)
    if (
        len(outer) > 2
        or (own_batch != 1 and own_batch != batch)
        or (own_heads != 1 and own_heads != heads)
        or own_rows * block_queries < queries
    ):
        raise ValueError(
            f"block_mask's kv_indices has shape {tuple(indices.shape)}; expected a batch of 1 or "
            f"{batch}, 1 or {heads} heads, and {_block_count(queries, block_queries)} rows"
        )
    if indices.device != query.device:
        raise ValueError(
            f"block_mask is on device {indices.device}; expected query's, {query.device}"
        )


def _convert(lists: list[Tensor], rows: int, columns: int) -> Blocks:
    partial = _as_booleans(lists[0], lists[1], rows, columns)
    if len(lists) == 2:
        return Blocks(partial)
    full = _as_booleans(lists[2], lists[3], rows, columns)
    listed = partial | full
    return Blocks(listed, full.expand_as(listed))


def _as_booleans(counts: Tensor, indices: Tensor, rows: int, columns: int) -> Tensor:
    is_used = torch.arange(indices.shape[-1], device=indices.device) < counts.unsqueeze(-1)
    # Unused entries, and any that name no block, land in a spare column on either side.
    places = torch.where(is_used, indices.long().clamp(-1, columns) + 1, 0)
    blocks = places.new_zeros((*places.shape[:-1], columns + 2), dtype=torch.bool)
    blocks = blocks.scatter(-1, places, True)[..., :rows, 1 : columns + 1]
    return blocks[(None,) * (4 - blocks.ndim)]
