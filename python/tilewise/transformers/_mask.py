"""The mask function: describes a forward pass's mask once, for all its layers."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import masking_utils

from tilewise import _torch_runner
from tilewise._call import Window
from tilewise.transformers import _packing, _padding
from tilewise.transformers._pattern import Pattern, recognise

# The encoders whose padded queries may be skipped. It takes a list: a two-way mask looks the same
# for cross-attention, whose queries are another text's, and SigLIP reads its result from padding.
_TEXT_ENCODERS = frozenset(
    {"albert", "bert", "camembert", "distilbert", "electra", "modernbert", "roberta", "xlm-roberta"}
    | {"mt5", "t5"}
)


@dataclass
class Visibility:
    """A mask in the terms of tilewise.attention."""

    causal: bool = False
    window: Window | None = None
    key_lengths: Tensor | None = None  # the filled part of a static cache
    padding: _padding.Padding | None = None
    offsets: Tensor | None = None  # of packed sequences, with the batch laid end to end
    # Whether position ids may show a packing that Transformers' own mask lacks.
    may_be_packed: bool = False
    positions_were_read: bool = False


@dataclass
class _Storage:
    """What a mask shares with its aliases, so that an edit of one shows in all."""

    build: Callable[[], Tensor]
    dense: Tensor | None = None


class CompactMask(Tensor):
    """Eager attention's (batch, 1, queries, keys) mask, with no memory behind it.

    Our attention reads only `visibility`. Some models slice, extend or add their mask themselves:
    the first such operation builds the real tensor, which stands for the mask from then on.
    """

    visibility: Visibility
    _storage: _Storage

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def create(
        visibility: Visibility, storage: _Storage, shape: tuple[int, ...], **kind: Any
    ) -> "CompactMask":
        mask = Tensor._make_wrapper_subclass(CompactMask, shape, **kind)
        mask.visibility, mask._storage = visibility, storage
        return mask

    @property
    def is_materialised(self) -> bool:
        return self._storage.dense is not None

    def materialise(self) -> Tensor:
        if self._storage.dense is None:
            dense = self._storage.build()
            if self.visibility.may_be_packed and self.visibility.offsets is not None:
                together = _packing.same_sequence(self.visibility.offsets, *self.shape[::2])
                dense = dense.where(together, torch.finfo(dense.dtype).min)
            self._storage.dense = dense.contiguous()
        return self._storage.dense

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # Gradient checkpointing detaches a layer's arguments before it runs the layer again.
        if func in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            (mask,) = args
            return cls.create(
                mask.visibility, mask._storage, mask.shape, dtype=mask.dtype, device=mask.device
            )
        args, kwargs = tree_map_only(cls, cls.materialise, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"CompactMask({tuple(self.shape)}, {self.visibility})"


@_torch_runner.untraced
def create_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    *,
    only_real_queries: bool = False,
    **kwargs: Any,
) -> Tensor:
    if isinstance(q_offset, Tensor):
        q_offset = q_offset.clone()  # a static cache advances its own in place
    build: Callable[[], Tensor] = partial(
        masking_utils.eager_mask,
        batch_size=batch_size,
        q_length=q_length,
        kv_length=kv_length,
        q_offset=q_offset,  # type: ignore[arg-type]
        kv_offset=kv_offset,
        mask_function=mask_function,
        attention_mask=attention_mask,
        dtype=dtype,
        device=device,
        **{**kwargs, "allow_is_bidirectional_skip": False},
    )
    pattern = recognise(mask_function)
    shape = (batch_size, 1, q_length, kv_length)
    shift = q_offset - kv_offset
    visibility = None if pattern is None else _place(pattern, shape, shift, device)
    if pattern is None or visibility is None:
        return build()
    if attention_mask is not None:
        visibility.may_be_packed = False  # as in Transformers, even if the mask hides nothing
        padding = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
        assert padding is not None
        real_keys = padding[:, kv_offset : kv_offset + kv_length].bool().expand(batch_size, -1)
        is_self = pattern.causal or (
            only_real_queries and q_length == kv_length and _is_text_encoder(kwargs.get("config"))
        )
        visibility.padding = _padding.find(
            real_keys, q_length, shift, pattern.has_diagonal, is_self, only_real_queries
        )
    return CompactMask.create(visibility, _Storage(build), shape, dtype=dtype, device=device)


def _place(
    pattern: Pattern, shape: tuple[int, ...], shift: int | Tensor, device: torch.device | str
) -> Visibility | None:
    """Puts the first query's diagonal on key `shift`, or returns None if no alignment does."""
    batch, _, queries, keys = shape
    visibility = Visibility(pattern.causal, (pattern.left, pattern.right))
    is_whole_text = isinstance(shift, int) and shift == 0 and queries == keys
    if pattern.sequence_ids is not None:
        if not is_whole_text:
            return None
        visibility.offsets = _packing.offsets_from_ids(pattern.sequence_ids.expand(batch, -1))
        return visibility
    visibility.may_be_packed = is_whole_text and pattern.causal

    # A static cache is longer than the text so far, whose end is where the diagonal must end.
    filled = shift + queries
    if not pattern.causal:
        ends_together = isinstance(filled, int) and filled == keys
        return visibility if ends_together or not pattern.has_diagonal else None
    if isinstance(filled, Tensor):
        visibility.key_lengths = filled.expand(batch)
    elif not queries <= filled <= keys:
        return None
    elif filled < keys:
        visibility.key_lengths = torch.full((batch,), filled, device=device)
    return visibility


def _is_text_encoder(config: Any) -> bool:
    is_listed = getattr(config, "model_type", None) in _TEXT_ENCODERS
    return is_listed and not getattr(config, "is_decoder", False)
