"""Recognises the mask functions that Transformers composes, so that no N x N mask is needed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers import masking_utils


@dataclass
class Pattern:
    """Which keys a query sees, in positions counted from the start of the text."""

    causal: bool = False
    left: int | None = None
    right: int | None = None
    sequence_ids: Tensor | None = None  # (batch, tokens), when a row holds several sequences

    @property
    def has_diagonal(self) -> bool:
        return self.causal or self.left is not None or self.right is not None

    def narrow(self, left: int, right: int | None) -> None:
        self.left = left if self.left is None else min(self.left, left)
        if right is not None:
            self.right = right if self.right is None else min(self.right, right)


def recognise(mask_function: Callable[..., Any]) -> Pattern | None:
    """Returns None for anything else, such as a model's own overlay."""
    pattern = Pattern()
    return pattern if _absorb(pattern, mask_function) else None


def _absorb(pattern: Pattern, function: Callable[..., Any]) -> bool:
    if getattr(function, "__module__", None) != masking_utils.__name__:
        return False
    cells = (cell.cell_contents for cell in function.__closure__ or ())
    captured = dict(zip(function.__code__.co_freevars, cells, strict=True))

    # A closure is known by the function that made it and by what it captured.
    match function.__qualname__.partition(".")[0], captured:
        case "bidirectional_mask_function", _:
            pass
        case "causal_mask_function", _:
            pattern.causal = True
        case "sliding_window_overlay", {"sliding_window": int(size)} if size > 0:
            pattern.narrow(size - 1, None)
        case "sliding_window_bidirectional_overlay", {"sliding_window": int(size)} if size >= 0:
            pattern.narrow(size, size)
        case "packed_sequence_mask_function", {"packed_sequence_mask": ids} if (
            pattern.sequence_ids is None
        ):
            pattern.sequence_ids = ids
        case "remap_positions_for_packed_sequence", {"mask_function": inner}:
            # Positions rise by one inside a packed sequence, so distances there are unchanged.
            return _absorb(pattern, inner)
        case "and_masks", {"mask_functions": parts}:
            return all(_absorb(pattern, part) for part in parts)
        case _:
            return False
    return True
