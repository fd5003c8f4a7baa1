"""Gives this package the name flash_attn, on request."""

import importlib
import sys
import warnings

_OURS, _THEIRS = "tilewise.flash_attn", "flash_attn"
_MODULES = ("", ".bert_padding", ".flash_attn_interface")


def install() -> None:
    """Makes `import flash_attn` give this package, for the rest of this process.

    Call it before importing the libraries that look for flash-attn. No file is written.

    Raises:
        RuntimeError: Another flash_attn has been imported already.
    """
    package = sys.modules[_OURS]
    imported = sys.modules.get(_THEIRS)
    if imported is package:
        return
    if imported is not None:
        raise RuntimeError(
            f"{imported!r} has been imported already, and its functions would stay in use; "
            "call tilewise.flash_attn.install() before anything imports flash_attn"
        )
    if "transformers" in sys.modules:
        warnings.warn(
            "Transformers has been imported already, and may remember that it found no flash_attn; "
            "call tilewise.flash_attn.install() first",
            stacklevel=2,
        )
    from tilewise.flash_attn._metadata import Finder

    sys.modules.update({_THEIRS + name: importlib.import_module(_OURS + name) for name in _MODULES})
    sys.meta_path.insert(0, Finder())
