"""torch.func inside torch.compile. Imported only then, because importing Dynamo takes seconds."""

from typing import Any

import torch

from tilewise import _torch_autograd as autograd


# Dynamo cannot look into these Functions, but the tracer that follows it can.
@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def attention(*call: Any) -> Any:
    return autograd.TransformedAttention.apply(*call)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def merge(*arrays: Any) -> Any:
    return autograd.TransformedMerge.apply(*arrays)
