"""Importing this module lets `torch.export.load` read programs that call tilewise."""

# These register the operators and their derivatives.
from tilewise import _torch_runner  # noqa: F401
from tilewise._flex import autograd as _autograd  # noqa: F401

__all__: list[str] = []
