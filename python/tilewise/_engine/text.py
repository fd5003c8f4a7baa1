"""Turns a sample's tokens into text as they arrive, and finds stop strings."""

from collections.abc import Sequence
from typing import Any

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_CONTEXT_TOKENS = 8


class TextStream:
    """Text is given out once it is certain: whole characters that cannot begin a stop string."""

    def __init__(self, tokenizer: Any, prompt: Sequence[int], stop: Sequence[str]) -> None:
        self.stopped = False
        self._tokenizer, self._stop = tokenizer, stop
        # A token's text depends on those before it: its leading space, or the rest of a character.
        self._context = list(prompt[-_CONTEXT_TOKENS:])
        while (text := self._decode(self._context)).startswith(_INCOMPLETE):
            del self._context[0]
        self._context_length = len(text)
        self._pending: list[int] = []
        self._pending_given = 0
        self._held = ""

    def add(self, token: int) -> str:
        self._pending.append(token)
        text = self._pending_text()
        whole = text.rstrip(_INCOMPLETE)
        new = whole[self._pending_given :]
        self._pending_given += len(new)
        if whole and whole == text:
            self._context, self._pending, self._pending_given = self._pending, [], 0
            self._context_length = len(self._decode(self._context))
        return self._release(new)

    def finish(self) -> str:
        if self.stopped:
            return ""
        return self._release(self._pending_text()[self._pending_given :]) + self._held

    def _decode(self, tokens: list[int]) -> str:
        text: str = self._tokenizer.decode(
            tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        return text

    def _pending_text(self) -> str:
        text = self._decode(self._context + self._pending)
        return text[self._context_length :]

    def _release(self, new: str) -> str:
        text = self._held + new
        if found := [text.index(stop) for stop in self._stop if stop in text]:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        held = (
            start
            for start in range(len(text))
            if any(stop.startswith(text[start:]) for stop in self._stop)
        )
        certain = next(held, len(text)) if self._stop else len(text)
        self._held = text[certain:]
        return text[:certain]
