"""Checks on option values that several commands share."""

import tempfile
from collections.abc import Collection
from pathlib import Path

from .errors import CommandError


def one_of(option: str, value: str, accepted: Collection[str]) -> str:
    if value not in accepted:
        raise CommandError(f"{option} is '{value}'; choose from {', '.join(accepted)}")
    return value


def comma_list(text: str) -> list[str]:
    return list(dict.fromkeys(item.strip() for item in text.split(",")))


def positive_integers(option: str, text: str) -> list[int]:
    items = comma_list(text)
    if not all(item.isdecimal() and 0 < int(item) < 2**31 for item in items):
        raise CommandError(
            f"{option} is '{text}'; expected integers from 1 to {2**31 - 1}, separated by commas"
        )
    return [int(item) for item in items]


def check_writable(path: Path) -> None:
    """Leaves an existing file as it is, and creates none."""
    try:
        with path.open("a") if path.exists() else tempfile.TemporaryFile(dir=path.parent):
            pass
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}") from error
