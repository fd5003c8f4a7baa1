"""What `patch_torch` returns. Importing this does not import PyTorch."""

from collections import Counter
from typing import Any


class TorchPatch:
    """A request, in force until `undo`, that PyTorch's attention calls come here.

    Attributes:
        taken: How many calls ran on this library.
        declined: For each reason, how many calls were left to PyTorch.
    """

    def __init__(self) -> None:
        from tilewise._patch import switch

        self.taken = 0
        self.declined: Counter[str] = Counter()
        switch.add(self)

    def undo(self) -> None:
        """Gives attention back to PyTorch, unless another patch is in force. The counts remain."""
        from tilewise._patch import switch

        switch.remove(self)

    def __enter__(self) -> "TorchPatch":
        return self

    def __exit__(self, *_: Any) -> None:
        self.undo()

    def __str__(self) -> str:
        total = self.taken + self.declined.total()
        reasons = (f"  {count} declined: {why}" for why, count in self.declined.most_common())
        return "\n".join((f"tilewise took {self.taken} of {total} attention calls", *reasons))


def patch_torch() -> TorchPatch:
    """Sends `scaled_dot_product_attention` and `nn.MultiheadAttention` calls to this library.

    It applies at once and to the whole process: eager and compiled code, however it imported the
    function. A call that this library cannot run goes to PyTorch as before.

    Returns:
        The patch. `undo()`, or the end of a `with` block, takes it back; printing it tells which
        calls were declined, and why.
    """
    return TorchPatch()
