"""Importing this module lets `torch.export.load` read programs that call tilewise."""

from tilewise import _torch_runner  # noqa: F401 (registers the operators and their derivatives)

__all__: list[str] = []
