"""Reads a node of format version 1 as one of today's."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from .program import ANCHOR, NO_STEPS, RETURN, Program, Step, input_name, step_name


def _concat(axis: int, parts: int) -> Step:
    return Step("Concat", tuple(map(input_name, range(min(parts, 65)))), {"axis": axis})


def _upsample(factors: Sequence[int]) -> Step:
    attributes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return Step("Resize", (input_name(0),), {"scales": tuple(factors), **attributes})


RETIRED: dict[str, Callable[..., Step]] = {
    "FusedConcat": _concat,
    "FusedUpsample": _upsample,
    "LayoutChange": lambda: Step(RETURN, (input_name(0),)),
}
"""The ops that are now a FusedElementwise, with the step that stands for their anchor."""


def migrated(op: str, saved: Mapping[str, Any]) -> dict[str, Any]:
    """A built-in op's attributes. Today's come through unchanged."""
    attributes = dict(saved)
    for old, new in (("head", "prologues"), ("tail", "epilogue")):
        if old in attributes and new in attributes:
            raise ValueError(f"{old!r} and {new!r} are one attribute: give it once")
    if "head" in attributes:
        attributes["prologues"] = [attributes.pop("head")]
    if "tail" in attributes:
        attributes["epilogue"] = attributes.pop("tail")
    if op not in RETIRED:
        return attributes
    epilogue = attributes.pop("epilogue", NO_STEPS)
    try:
        first = RETIRED[op](**attributes)
    except TypeError:
        raise ValueError(f"{op} cannot have the attributes {attributes}") from None
    epilogue = epilogue if isinstance(epilogue, Program) else Program.from_json(epilogue)
    return {"epilogue": preceded([first], epilogue)}


def preceded(steps: Sequence[Step], program: Program) -> Program:
    """The program, with the result of `steps` in place of its anchor."""
    names: dict[Any, str] = {ANCHOR: step_name(len(steps) - 1)}
    names |= {step_name(i): step_name(len(steps) + i) for i in range(len(program.steps))}
    later = (replace(s, args=tuple(names.get(a, a) for a in s.args)) for s in program.steps)
    return Program((*steps, *later))
