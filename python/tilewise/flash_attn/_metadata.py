"""Tells importlib.metadata of a flash-attn, since libraries ask it before they import one."""

from importlib.metadata import Distribution, DistributionFinder
from os import PathLike
from pathlib import Path
from typing import Any

from tilewise import flash_attn

_FILES = {
    "METADATA": f"Metadata-Version: 2.1\nName: flash_attn\nVersion: {flash_attn.__version__}\n",
    "top_level.txt": "flash_attn\n",
}


class _StandIn(Distribution):
    def read_text(self, filename: str) -> str | None:
        return _FILES.get(filename)

    def locate_file(self, path: str | PathLike[str]) -> Any:
        return Path(__file__).parents[1] / path


class Finder(DistributionFinder):
    def find_spec(self, *_: Any, **__: Any) -> None:
        """The modules are in sys.modules."""

    def find_distributions(self, context: Any = None) -> list[Distribution]:
        name = getattr(context, "name", None) or "flash_attn"
        return [_StandIn()] if name.lower().replace("-", "_") == "flash_attn" else []
