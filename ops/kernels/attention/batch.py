"""Attention's factors and the operands of its scores, as matrices that go together."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ...maps.mapped import Lookup, Source, moved, with_item
from ...planning.sizes import is_open
from ...planning.tensor import Shape, broadcast_shapes
from ...spec.program import Program
from .matrices import Matrices, matrices_of
from .running_softmax import Formula
from .scoring import ABSENT, Scoring, regrouped, scoring_of


@dataclass(frozen=True)
class Batch:
    q: Source
    k: Source
    v: Source
    group: int
    """How many heads of q share one of k and v."""
    shape: Shape
    """The axes before a matrix's two."""
    queries: int
    keys: int
    scores: Scoring
    future: Scoring
    visible: Scoring
    weights: Scoring
    packed: int = 1
    """How many of a group's heads are taken as the rows of one matrix: one, or all."""

    @classmethod
    def of(
        cls, q: Source, k: Source, v: Source, inputs: Sequence[Source], programs: Sequence[Program]
    ) -> Batch:
        """The programs are `scores`, `future`, `visible` and `weights`."""
        group = _group_of(q, k, v)
        leading = broadcast_shapes(q.shape[:-2], _repeated(k, group).shape[:-2])
        products = (*leading, q.shape[-2], k.shape[-2])
        scores = scoring_of(programs[0], inputs, products)
        future, visible = (scoring_of(p, inputs, products) if p else ABSENT for p in programs[1:3])
        regrouping, *others = scores.regroupings + future.regroupings + visible.regroupings or [()]
        if any(other != regrouping for other in others):
            raise ValueError("the programs reshape the products in more than one way")
        if regrouping:
            q, k = regrouped(q, regrouping), regrouped(_repeated(k, group), regrouping)
            v, group = _repeated(v, group), 1

        # An operand may broadcast a single query, or a single key.
        of_k, of_v = (_repeated(x, group).shape[:-2] for x in (k, v))
        shapes = (*q.shape[:-1], 1), (*of_k, 1, k.shape[-2]), (*of_v, 1, 1)
        *shape, queries, keys = broadcast_shapes(*shapes, scores.shape, future.shape, visible.shape)
        if keys != v.shape[-2]:
            raise mismatch(q, k, v)
        whole = (*shape, queries, keys)
        weights = scoring_of(programs[3], inputs, whole) if programs[3] else ABSENT
        if any(weights.regroupings) or broadcast_shapes(whole, weights.shape) != whole:
            raise ValueError("attribute 'weights' must keep the shape of its anchor")
        return cls(q, k, v, group, tuple(shape), queries, keys, scores, future, visible, weights)

    @property
    def leading(self) -> Shape:
        """The axes that count the matrices."""
        return self.shape if self.packed == 1 else (*self.shape[:-1], self.k.shape[1])

    @property
    def matrices(self) -> int:
        return math.prod(self.leading)

    def by_query(self, x: Source, cols: int, *, addressed: bool = False) -> Matrices | Lookup:
        x = x.broadcast_to((*self.shape, self.queries, cols))
        if self.packed == 1:
            return matrices_of(x, addressed=addressed)
        return matrices_of(x.split(x.ndim - 3, self.leading[-1]), 2, addressed=addressed)

    def by_key(self, x: Source) -> Matrices | Lookup:
        x = _repeated(x, self.group // self.packed)
        return matrices_of(x.broadcast_to((*self.leading, self.keys, x.shape[-1])), addressed=True)

    def formula(self, scoring: Scoring) -> Formula:
        return Formula(scoring.code, tuple(self.by_query(x, self.keys) for x in scoring.operands))


def mismatch(*factors: Source) -> ValueError:
    shapes = ", ".join(str(list(x.shape)) for x in factors)
    return ValueError(f"q, k and v of shapes {shapes} cannot be multiplied")


def _group_of(q: Source, k: Source, v: Source) -> int:
    if not q.ndim == k.ndim == v.ndim == 4:
        return 1
    heads, shared = q.shape[1], k.shape[1]
    fewest = 2 if is_open(heads) or is_open(shared) else 1  # A single head broadcasts anyway.
    is_grouped = fewest <= shared == v.shape[1] < heads and heads % shared == 0
    return int(heads // shared) if is_grouped else 1


def _repeated(x: Source, group: int) -> Source:
    if group == 1:
        return x
    shape = with_item(x.shape, 1, x.shape[1] * group)
    return moved(x, shape, lambda at: with_item(at, 1, at[1] // group))
