"""Write the terms of attention's scores as its node's programs.

Building them once for each side of the diagonal shows whether a mask is causal. No result depends
on that verdict: the node keeps the scores of both sides, and its kernel finds out what it can skip.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir

from ...ops.kernels.attention import FACTORS
from ...ops.spec.program import (
    ANCHOR,
    MAX_STEPS,
    NO_STEPS,
    RESHAPES,
    Argument,
    Program,
    Size,
    Step,
    input_name,
    is_monotone,
    step_name,
)
from ..report import Refusal, require
from ..shapes.size_formulas import Measure
from .scores import Applied, Side, Term, reads_product

_HIDING = -1e4
"""Under a fill this low, the kernel can nearly always skip the future."""

_OnSide = Callable[[Side], Term]


@dataclass(frozen=True)
class Scores:
    """An empty `future` is -inf, and an empty `visible` is true."""

    operands: list[ir.Value]
    program: Program
    visible: Program
    future: Program = NO_STEPS
    causal: bool = False
    weights: Program = NO_STEPS


def scores_from(scores_on: _OnSide, visible_on: _OnSide, is_causal: bool) -> Scores:
    """The cheapest programs that give the model's weights. Raises Refusal."""
    if is_causal:
        return _written(scores_on("lower"), visible_on("lower"), scores_on("upper"))
    with suppress(Refusal):
        split = _written(scores_on("lower"), visible_on("lower"), scores_on("upper"))
        if _is_worth_splitting(split, excludes_future=visible_on("upper") == 0.0):
            return split
    return _written(scores_on(None), visible_on(None))


def unsplit_scores(scores: Term, visible: Term, is_causal: bool) -> Scores:
    """For a node whose diagonal is not that of its masks. Raises Refusal."""
    return replace(_written(scores, visible), causal=is_causal)


def weighed_scores(scores: Term, weights: Term) -> Scores:
    """No key can be skipped, since a probability of 0 may have any weight. Raises Refusal."""
    require(reads_product(weights), "its weights do not depend on its scores")
    written = _written(scores, 1.0)
    operands = {value: input_name(FACTORS + i) for i, value in enumerate(written.operands)}
    return replace(written, weights=_program_of(weights, operands), operands=list(operands))


def _is_worth_splitting(split: Scores, excludes_future: bool) -> bool:
    fill = _fill_of(split.future)
    # Under a finite fill a row that is all padding weighs the future too, which is a slow path.
    is_alone = not split.program.inputs and not split.visible
    hides = fill == -math.inf or (fill <= _HIDING and (is_alone or excludes_future))
    return hides and is_monotone(split.future)


def _fill_of(future: Program) -> float:
    """The lowest number that it adds to every score, or puts in its place."""
    fills: dict[str, float] = {}
    fill = -math.inf
    for index, step in enumerate(future.steps):
        args = [fills.get(arg, 0.0) if isinstance(arg, str) else arg for arg in step.args]
        fill = min(args) if step.op in ("Add", "Cast", "Identity", "Sum", *RESHAPES) else 0.0
        fill = fills[step_name(index)] = max(args[1:]) if step.op == "Where" else fill
    return fill


def _written(scores: Term, visible: Term, future: Term | None = None) -> Scores:
    require(reads_product(scores), "its mask hides every score")
    operands: dict[ir.Value, str] = {}
    program = NO_STEPS if scores == ANCHOR else _program_of(scores, operands)
    return Scores(
        program=program,
        visible=NO_STEPS if visible == 1.0 else _program_of(visible, operands),
        future=NO_STEPS if future is None or future == -math.inf else _program_of(future, operands),
        causal=future is not None,
        operands=list(operands),
    )


def _program_of(result: Term, operands: dict[ir.Value, str]) -> Program:
    """Adds to `operands` those that it is the first to read."""
    steps: list[Step] = []
    names: dict[Applied, str] = {}

    def name_of(term: Term) -> Argument:
        if isinstance(term, ir.Value):
            return operands.setdefault(term, input_name(FACTORS + len(operands)))
        if not isinstance(term, Applied):
            return term
        if term not in names:
            args = tuple(map(name_of, term.args))
            steps.append(Step(term.op, args, {n: sized(a) for n, a in term.attributes.items()}))
            names[term] = step_name(len(steps) - 1)
        return names[term]

    def sized(formula: Any) -> Any:
        match formula:
            case Measure(value, axis):
                return Size("Dim", (str(name_of(value)), axis))
            case Size(op, args):
                return Size(op, sized(args))
        return tuple(map(sized, formula)) if isinstance(formula, tuple) else formula

    name_of(result if isinstance(result, Applied) else Applied("Identity", (result,)))
    require(len(steps) <= MAX_STEPS, f"its scores take more than {MAX_STEPS} steps")
    return Program(tuple(steps))
