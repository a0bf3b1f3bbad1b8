"""Lowers a program on attention's products, which it may reshape as long as matrices stay whole."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...maps.evaluation import Evaluation
from ...maps.mapped import Source, reshaped
from ...planning.tensor import Buffer, Role, Shape, Tensor, broadcast_shapes
from ...spec.code import Code, Expr, assemble
from ...spec.program import ANCHOR, RESHAPES, Program

Regrouping = tuple[tuple[Shape, Shape], ...]
"""The leading axes before and after each Reshape between a value and the program's result."""


class Scoring(NamedTuple):
    code: Code
    """It is given the products and then the operands, and is never empty."""
    operands: tuple[Source, ...]
    """They broadcast to `shape`."""
    shape: Shape
    regroupings: set[Regrouping]
    """Of the products, each time that it reads them."""


def scoring_of(program: Program, inputs: Sequence[Source], products: Shape) -> Scoring:
    unstored = Tensor.contiguous(Buffer(Role.SCRATCH), np.dtype(np.float32), products)
    evaluation = Evaluation(program, inputs, unstored)
    anchor, regroupings = Expr("given"), set[Regrouping]()
    leaves: dict[tuple[str, Regrouping], Expr] = {}

    @functools.cache
    def trace(name: str, later: Regrouping) -> Expr:
        step = evaluation.steps.get(name)
        if name == ANCHOR:
            regroupings.add(later)
            return anchor
        if step and step.is_elementwise:
            return step.trace({arg: trace(arg, later) for arg in step.names})
        if step and name in evaluation.frames:
            before, after = evaluation[step.names[0]].shape, evaluation[name].shape
            if step.op not in RESHAPES or before[-2:] != after[-2:]:
                raise ValueError(f"a {step.op} of the scores does not keep their matrices whole")
            return trace(step.names[0], ((before[:-2], after[:-2]), *later))
        return leaves.setdefault((name, later), Expr("given"))

    name = evaluation.results[0]
    result = Expr("copy", trace(name, ()))
    operands = tuple(regrouped(evaluation[name], later) for name, later in leaves)
    code = assemble([anchor, *leaves.values()], [result])
    return Scoring(code, operands, evaluation[name].shape, regroupings)


def regrouped(x: Source, regrouping: Regrouping) -> Source:
    """The matrix of `x` that goes with each matrix of the result."""
    matrix = broadcast_shapes(x.shape[-2:], (1, 1))
    for before, after in regrouping:
        x = reshaped(x.broadcast_to((*before, *matrix)), (*after, *matrix))
    return x
