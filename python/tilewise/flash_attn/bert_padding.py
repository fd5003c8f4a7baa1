"""flash-attn's helpers between a padded batch and packed sequences. Gradients flow through them."""

import torch
from torch import Tensor

__all__ = [
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """The rows of `input` at `indices`."""
    return input.index_select(0, indices)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """The rows of `input` at `indices`, and `input` itself."""
    return index_first_axis(input, indices), input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """`first_axis_dim` rows, which are `values` at `indices` and zeros elsewhere."""
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put_((indices,), values)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undoes `unpad_input`, with zeros as the padding."""
    rows = index_put_first_axis(hidden_states, indices, batch * seqlen)
    return rows.view(batch, seqlen, *rows.shape[1:])


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Packs the tokens of (batch, sequence, ...) that either (batch, sequence) mask marks.

    Returns:
        The packed tokens; their places in the flattened batch; the sequences' offsets; the longest
        sequence's length; and each sequence's count of the tokens in `attention_mask` alone.
    """
    used = _marked("attention_mask", attention_mask, hidden_states)
    kept = used
    if unused_mask is not None:
        kept = used | _marked("unused_mask", unused_mask, hidden_states)
    return *_pack(hidden_states, kept, kept.sum(1)), used.sum(1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """Packs a batch whose rows each hold several sequences, end to end.

    A row of `attention_mask_in_length`, (batch, sequence), lists their lengths and then zeros.
    Returns the first four results of `unpad_input`.
    """
    listed = _marked("attention_mask_in_length", attention_mask_in_length, hidden_states)
    totals, width = attention_mask_in_length.sum(1, keepdim=True), listed.shape[1]
    if bool((totals > width).any() | (attention_mask_in_length < 0).any()):
        raise ValueError(
            "attention_mask_in_length has a negative length, or a row whose lengths add up to "
            f"more than the {width} tokens that it holds"
        )
    kept = torch.arange(width, device=totals.device) < totals
    return _pack(hidden_states, kept, attention_mask_in_length[listed])


def _marked(name: str, mask: Tensor, hidden_states: Tensor) -> Tensor:
    if mask.shape != hidden_states.shape[:2]:
        raise ValueError(
            f"{name} has shape {tuple(mask.shape)}; "
            f"expected hidden_states' (batch, sequence), {tuple(hidden_states.shape[:2])}"
        )
    return mask != 0


def _pack(
    hidden_states: Tensor, kept: Tensor, lengths: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    (indices,) = kept.flatten().nonzero(as_tuple=True)
    lengths = torch.cat([lengths.new_zeros(1), lengths])
    tokens = index_first_axis(hidden_states.flatten(0, 1), indices)
    return tokens, indices, lengths.cumsum(0, dtype=torch.int32), int(lengths.max())
