"""Checks on option values that several commands share."""

from collections.abc import Collection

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
