"""Lowers a program on attention's products, which it may reshape as long as matrices stay whole."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...maps.evaluation import Evaluation
from ...maps.mapped import Source, reshaped
from ...planning.tensor import Buffer, Role, Shape, Tensor, broadcast_shapes
from ...spec.code import NO_CODE, Code, Expr, assemble
from ...spec.program import ANCHOR, RESHAPES, Program

Regrouping = tuple[tuple[Shape, Shape], ...]
"""The leading axes before and after each Reshape between a value and the program's result."""


class Scoring(NamedTuple):
    code: Code
    """It is given the products and then the operands, and is never empty."""
    operands: tuple[Source, ...]
    """They broadcast to `shape`."""
    shape: Shape
    regroupings: tuple[Regrouping, ...]
    """Of the products, each time that it reads them."""


ABSENT = Scoring(NO_CODE, (), (), ())


def scoring_of(program: Program, inputs: Sequence[Source], products: Shape) -> Scoring:
    unstored = Tensor.contiguous(Buffer(Role.SCRATCH), np.dtype(np.float32), products)
    evaluation = Evaluation(program, inputs, unstored)

    def leading_axes(name: str) -> tuple[Shape, Shape]:
        step = evaluation.steps[name]
        before, after = evaluation[step.names[0]].shape, evaluation[name].shape
        if step.op not in RESHAPES or before[-2:] != after[-2:]:
            raise ValueError(f"a {step.op} of the scores does not keep their matrices whole")
        return before[:-2], after[:-2]

    def regrouping(moves: tuple[str, ...]) -> Regrouping:
        return tuple(map(leading_axes, moves))

    last = evaluation.results[0]
    unmoved: tuple[str, ...] = ()
    (result,), leaves = evaluation.traced([(last, unmoved)], lambda name, later: (name, *later))
    reads = {later: leaves.pop((name, later)) for name, later in list(leaves) if name == ANCHOR}
    operands = tuple(regrouped(evaluation[name], regrouping(later)) for name, later in leaves)
    anchors = reads.values() or [Expr("given")]  # Attention refuses more than one.
    code = assemble([*anchors, *leaves.values()], [Expr("copy", result)])
    return Scoring(code, operands, evaluation[last].shape, tuple(map(regrouping, reads)))


def regrouped(x: Source, regrouping: Regrouping) -> Source:
    """The matrix of `x` that goes with each matrix of the result."""
    matrix = broadcast_shapes(x.shape[-2:], (1, 1))
    for before, after in regrouping:
        x = reshaped(x.broadcast_to((*before, *matrix)), (*after, *matrix))
    return x
