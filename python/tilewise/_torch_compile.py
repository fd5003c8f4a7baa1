"""What torch.compile must not look into. Imported only then, as importing Dynamo takes seconds."""

from typing import Any

import torch

from tilewise import _torch
from tilewise import _torch_autograd as autograd


# Dynamo guards on this setting, and compiles again when it changes.
@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def matmuls_allow_tf32() -> bool:
    return _torch.matmuls_allow_tf32()


# Dynamo cannot look into these Functions, but the tracer that follows it can.
@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def attention(*call: Any) -> Any:
    return autograd.TransformedAttention.apply(*call)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def merge(*arrays: Any) -> Any:
    return autograd.TransformedMerge.apply(*arrays)
