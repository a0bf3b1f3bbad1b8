"""Whether a program takes its extremes at the ends of any range of its anchor."""

from __future__ import annotations

from .program import ANCHOR, Program, Step, step_name

_IN_ANY_ARGUMENT = ("Add", "Identity", "Max", "Min", "Mul", "Neg", "Relu", "Sub", "Sum", "Tanh")
_BOOL = 9


def is_monotone(program: Program) -> bool:
    """Whatever its operands are, its result only rises or only falls as its anchor grows."""
    varying = {ANCHOR}
    for index, step in enumerate(program.steps):
        if positions := [at for at, arg in enumerate(step.args) if arg in varying]:
            if not _keeps_direction(step, positions):
                return False
            varying.add(step_name(index))
    return True


def _keeps_direction(step: Step, varying: list[int]) -> bool:
    if step.op == "Where":
        return 0 not in varying
    if step.op in ("Cast", "Clip", "Div"):
        return varying == [0] and step.attributes.get("to") != _BOOL
    return step.op in _IN_ANY_ARGUMENT and len(varying) == 1
