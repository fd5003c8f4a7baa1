"""Turns a tape into the bodies of a variant's functions, and derives the gradient's."""

import re
from functools import lru_cache
from typing import NamedTuple

from tilewise._flex.primitives import PRIMITIVES
from tilewise._flex.tape import REAL

_CACHED_TAPES = 1024


class _Step(NamedTuple):
    name: str
    kind: str
    primitive: str
    operands: list[str]


class Derivative(NamedTuple):
    body: str
    #: The captured tensors that receive a gradient.
    tensors: frozenset[str]
    #: Those of them whose elements each serve many pairs of a query and a key.
    shared_tensors: frozenset[str]


@lru_cache(_CACHED_TAPES)
def body(tape: str) -> str:
    if not tape:
        return ""
    steps, result = _parse(tape)
    return "\n".join([*map(_definition, steps), f"return {result};"])


@lru_cache(_CACHED_TAPES)
def derivative(tape: str) -> Derivative:
    """Reverse mode: the steps again, and then their derivatives from the last to the first."""
    if not tape:
        return Derivative("", frozenset(), frozenset())
    steps, result = _parse(tape)
    lines = []
    varying = _varying(steps)
    gains = {result: ["gradient"]} if result in varying else {}
    maybe_unselected: set[str] = set()
    reads = []
    for step in reversed(steps):
        if step.name not in gains:
            continue
        gradient = f"d_{step.name}"
        lines.append(f"const Real {gradient} = {' + '.join(gains[step.name])};")
        if step.primitive == "read":
            tensor, *indices = step.operands
            lines.append(f"{tensor}.add_gradient({', '.join([gradient, *indices])});")
            reads.append((tensor, indices))
            continue
        _, templates, selects = PRIMITIVES[step.primitive]
        for operand, template in zip(step.operands, templates, strict=False):
            if not template or operand not in varying:
                continue
            gain = template.format(*step.operands, y=step.name, g=gradient, kind=REAL)
            if step.name in maybe_unselected and not selects and template not in ("{g}", "-{g}"):
                # A branch that was not taken may hold NaN or infinity, which 0 does not cancel.
                gain = f"{gradient} == 0 ? Real(0) : ({gain})"
            if selects or step.name in maybe_unselected:
                maybe_unselected.add(operand)
            gains.setdefault(operand, []).append(f"({gain})")
    lines.append(f"return {' + '.join(gains.get('score', ['Real(0)']))};")
    return Derivative(
        "\n".join([*map(_definition, _needed(steps, " ".join(lines))), *lines]),
        frozenset(tensor for tensor, _ in reads),
        frozenset(tensor for tensor, indices in reads if not {"query", "key"} <= set(indices)),
    )


def _parse(tape: str) -> tuple[list[_Step], str]:
    """Returns the steps that the result needs, and the result."""
    *earlier, last = tape.split(";")
    result = last.split(" ")[-1]
    steps = []
    for index, text in enumerate(earlier):
        kind, primitive, *operands = text.split(" ")
        steps.append(_Step(f"v{index}", kind, primitive, operands))
    return _needed(steps, result), result


def _needed(steps: list[_Step], text: str) -> list[_Step]:
    """No others may be written: a derivative that mentions the score takes a slower kernel."""
    names, kept = set(re.findall(r"\w+", text)), []
    for step in reversed(steps):
        if step.name in names:
            kept.append(step)
            names.update(step.operands)
    return kept[::-1]


def _definition(step: _Step) -> str:
    if step.primitive == "read":
        value = f"{step.operands[0]}({', '.join(step.operands[1:])})"
    else:
        value = PRIMITIVES[step.primitive].value.format(*step.operands, kind=step.kind)
    return f"const {step.kind} {step.name} = {value};"


def _varying(steps: list[_Step]) -> set[str]:
    """The values that have a derivative by the score or by a captured tensor."""
    varying = {"score"}
    for step in steps:
        if step.kind == REAL and (
            step.primitive == "read"
            or (PRIMITIVES[step.primitive].derivatives and not varying.isdisjoint(step.operands))
        ):
            varying.add(step.name)
    return varying
