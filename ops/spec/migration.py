"""Reads a node of format version 1 as one of today's."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from .program import ANCHOR, NO_STEPS, RETURN, Program, Size, Step, input_name, step_name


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
    if op == "FusedAttention":
        return _attention(**attributes)
    if op not in RETIRED:
        return attributes
    epilogue = attributes.pop("epilogue", NO_STEPS)
    try:
        first = RETIRED[op](**attributes)
    except TypeError:
        raise ValueError(f"{op} cannot have the attributes {attributes}") from None
    return {"epilogue": preceded([first], _program(epilogue))}


def _program(saved: Any) -> Program:
    return saved if isinstance(saved, Program) else Program.from_json(saved)


def _attention(
    columns: Any = None, head_size: Any = 0, merge_heads: Any = False, **attributes: Any
) -> dict[str, Any]:
    """Version 1 had attributes of its own to split heads off their inputs, and to merge them."""
    if columns is not None:
        if not isinstance(columns, list | tuple) or len(columns) != 3:
            raise ValueError("attribute 'columns' must have an entry for each of q, k and v")
        attributes["prologues"] = [_heads(*each, head_size) for each in enumerate(columns)]
    if merge_heads:
        width = Size("Mul", (Size("Dim", (ANCHOR, 1)), Size("Dim", (ANCHOR, 3))))
        merging = _swapped(ANCHOR), Step("Reshape", (step_name(0),), {"shape": (0, 0, width)})
        attributes["epilogue"] = preceded(merging, _program(attributes.get("epilogue", NO_STEPS)))
    return attributes


def _heads(index: int, columns: Any, size: Any) -> Program:
    match columns, size:
        case None, _:
            return NO_STEPS
        case [int(start), int(stop)], int() if 0 < size <= stop - start <= stop:
            bounds = {"starts": (start,), "ends": (stop,), "axes": (2,)}
            cut = Step("Slice", (input_name(index),), bounds)
            split = Step(
                "Reshape", (step_name(0),), {"shape": (0, 0, (stop - start) // size, size)}
            )
            return Program((cut, split, _swapped(step_name(1))))
    raise ValueError(f"attribute 'columns' has {columns}, which is not heads of 'head_size' {size}")


def _swapped(name: str) -> Step:
    return Step("Transpose", (name,), {"perm": (0, 2, 1, 3)})


def preceded(steps: Sequence[Step], program: Program) -> Program:
    """The program, with the result of `steps` in place of its anchor."""
    names: dict[Any, str] = {ANCHOR: step_name(len(steps) - 1)}
    names |= {step_name(i): step_name(len(steps) + i) for i in range(len(program.steps))}
    later = (replace(s, args=tuple(names.get(a, a) for a in s.args)) for s in program.steps)
    return Program((*steps, *later))
