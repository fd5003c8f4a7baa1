"""Makes sure that all ranks are in the same valid call, before any of them waits for a tensor."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from tilewise.distributed._group import Group

#: What must be the same on every rank, by the name that an error gives it.
Terms = Mapping[str, object]

_NOTE_BYTES = 1024
_REFUSALS = {kind.__name__: kind for kind in (TypeError, ValueError, NotImplementedError)}
_TERMS = "terms"


def agree(group: Group, tensor: object, check: Callable[[], Terms]) -> Terms:
    """Raises on every rank if `check` raises on one, or if what it gives differs between them.

    `tensor` is any operand of the call: it tells which GPU is this rank's.
    """
    try:
        terms = check()
    except Exception as error:
        _exchange(group, tensor, f"{type(error).__name__}\n{error}")
        raise
    lines = (f"{name} is {value}" for name, value in terms.items())
    notes = _exchange(group, tensor, "\n".join((_TERMS, *lines)))

    by_rank = dict(zip(group.global_ranks, notes, strict=True))
    for rank, (kind, *message) in by_rank.items():
        if kind != _TERMS:
            refusal = _REFUSALS.get(kind, RuntimeError)
            raise refusal(f"rank {rank} could not make this call: {' '.join(message)}")
    for rank, note in by_rank.items():
        for first, other in zip(notes[0], note, strict=False):
            if first != other:
                raise ValueError(
                    f"the ranks must agree, but {first} on rank {group.global_ranks[0]}, "
                    f"and {other} on rank {rank}"
                )
    return terms


def terms_of(name: str, tensor: object, group: Group) -> dict[str, object]:
    """Describes a tensor, after checking that the group can serve its device."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; it must be a torch.Tensor")
    if tensor.device.type not in group.backends:
        raise ValueError(
            f"{name} is on {tensor.device}, but the group serves only {', '.join(group.backends)}"
        )
    return {
        f"{name}'s shape": tuple(tensor.shape),
        f"{name}'s dtype": tensor.dtype,
        f"{name}'s device": tensor.device.type,
    }


def _exchange(group: Group, tensor: object, note: str) -> list[list[str]]:
    """The lines of every rank's note."""
    with group.failing_together():
        if group.size > 1:
            text = bytearray(note.encode(errors="replace")[:_NOTE_BYTES].ljust(_NOTE_BYTES))
            own = torch.frombuffer(text, dtype=torch.uint8).to(_device_for_notes(group, tensor))
            rows = torch.stack(group.gather(own)).tolist()
            return [bytes(row).decode(errors="ignore").rstrip().split("\n") for row in rows]
    return [note.split("\n")]


def _device_for_notes(group: Group, tensor: object) -> torch.device:
    """Its type depends on the group alone, so that a rank with a misplaced tensor is heard too."""
    if "cpu" in group.backends:  # which spares a wait for the GPU
        return torch.device("cpu")
    return tensor.device if isinstance(tensor, Tensor) and tensor.is_cuda else torch.device("cuda")
