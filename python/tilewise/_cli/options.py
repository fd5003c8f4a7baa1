"""Checks on option values that several commands share."""

import re
import tempfile
from collections.abc import Collection
from pathlib import Path

import typer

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


def head_and_value_dim(entry: str) -> tuple[int, int]:
    dims = re.fullmatch(r"0*([1-9]\d{0,8})(?: *: *0*([1-9]\d{0,8}))?", entry.strip())
    if dims is None:
        raise CommandError(f"--dim is '{entry}'; expected a positive integer, or two as in 192:128")
    return int(dims[1]), int(dims[2] or dims[1])


def count_option(help_text: str) -> object:
    return typer.Option(min=1, max=2**31 - 1, help=help_text)


def check_writable(path: Path) -> None:
    """Leaves an existing file as it is, and creates none."""
    try:
        with path.open("a") if path.exists() else tempfile.TemporaryFile(dir=path.parent):
            pass
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}") from error
