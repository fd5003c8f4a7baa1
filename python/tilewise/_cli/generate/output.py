"""Results on standard output; everything else on standard error."""

import json
import statistics
import sys
import textwrap
import time

from ..._engine.engine import Statistics
from ..._engine.request import Request
from .. import terminal
from ..bench import units
from .prompts import Entry

_REDRAW_SECONDS = 0.2


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


class Progress:
    """While it is shown it takes over standard output, so close it before writing a result."""

    def __init__(self, prompts: int) -> None:
        self.tokens = 0
        self._bar = terminal.progress()
        self._task = self._bar.add_task("", total=prompts)
        self._next_redraw = 0.0

    def show(self, finished: int) -> None:
        if time.monotonic() >= self._next_redraw:
            self._next_redraw = time.monotonic() + _REDRAW_SECONDS
            self._bar.start()
            description = f"{self.tokens:,} new tokens"
            self._bar.update(self._task, completed=finished, description=description, refresh=True)

    def close(self) -> None:
        self._bar.live.stop()


class PlainText:
    """Continuations in the order of their prompts."""

    def __init__(self, entries: list[Entry]) -> None:
        self._has_headings = len(entries) > 1
        self._next = 1
        self._waiting: dict[int, tuple[Entry, Request]] = {}

    def write(self, entry: Entry, request: Request) -> None:
        self._waiting[entry.number] = entry, request
        while self._next in self._waiting:
            self._print(*self._waiting.pop(self._next))
            self._next += 1

    def _print(self, entry: Entry, request: Request) -> None:
        if request.error:
            note(f"Error: prompt {entry.number}: {request.error}")
        for index, sample in enumerate(request.samples, start=1):
            if sample.finish_reason == "cancelled":
                continue
            if self._has_headings or len(request.samples) > 1:
                text = entry.prompt if isinstance(entry.prompt, str) else entry.prompt[0]["content"]
                which = f", sample {index}" if len(request.samples) > 1 else ""
                note(f"--- prompt {entry.number}{which}: {textwrap.shorten(text, 70)}")
            print(sample.text, flush=True)


class JsonLines:
    """A line for each sample or error, as its request finishes."""

    def write(self, entry: Entry, request: Request) -> None:
        source = {"line": entry.number} | ({} if entry.id is None else {"id": entry.id})
        if request.error:
            note(f"Error: line {entry.number}: {request.error}")
            print(json.dumps(source | {"error": request.error}), flush=True)
        for index, sample in enumerate(request.samples):
            result = {
                "sample": index,
                "text": sample.text,
                "finish_reason": sample.finish_reason,
                "prompt_tokens": len(request.prompt_tokens),
                "new_tokens": len(sample.tokens),
            }
            if sample.finish_reason != "cancelled":
                print(json.dumps(source | result), flush=True)


def summarise(requests: list[Request], totals: Statistics, seconds: float) -> None:
    waits = [each.seconds_to_first_token for each in requests if each.seconds_to_first_token]
    if not waits:
        return
    tokens = sum(len(sample.tokens) for request in requests for sample in request.samples)
    used, contiguous = totals.peak_pages, totals.peak_contiguous_pages
    note(
        f"\n{tokens:,} new tokens in {units.duration(seconds)}: "
        f"{units.figure(tokens / seconds)} tokens/s\n"
        f"time to first token: median {units.duration(statistics.median(waits))}, "
        f"longest {units.duration(max(waits))}\n"
        f"pages at the peak: {used:,} of {totals.pages:,} used "
        f"({units.size(used * totals.page_bytes)}), {totals.peak_shared_pages:,} shared\n"
        f"a contiguous cache would have needed {contiguous:,} pages "
        f"({units.size(contiguous * totals.page_bytes)})\n"
        f"tokens reused from the cache: {totals.reused_tokens:,}; "
        f"preemptions: {totals.preemptions:,}"
    )
