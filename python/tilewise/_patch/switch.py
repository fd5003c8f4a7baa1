"""Keeps PyTorch's attention redirected for as long as any patch is in force."""

import threading
from contextlib import ExitStack

from tilewise._patch import redirection
from tilewise._patch.handle import TorchPatch

_lock = threading.Lock()
_redirection = ExitStack()
_patches: list[TorchPatch] = []


def add(patch: TorchPatch) -> None:
    with _lock:
        if not _patches:
            _redirection.enter_context(redirection.redirected(_count))
        _patches.append(patch)


def remove(patch: TorchPatch) -> None:
    with _lock:
        if patch in _patches:
            _patches.remove(patch)
        if not _patches:
            _redirection.close()


def _count(reason: str | None) -> None:
    with _lock:
        for patch in _patches:
            if reason is None:
                patch.taken += 1
            else:
                patch.declined[reason] += 1
