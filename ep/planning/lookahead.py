"""Predicts the plans that a run will need, so that their kernels can compile together.

ORT reveals a node's shapes only when it runs the node. But one node's shapes give values to the
model's symbolic sizes, and each plan gives the shapes that its readers will see. What is still
unknown is guessed: a kernel serves many sizes, and a wrong guess only wastes a compile.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence

from ...ops.planning.plan import Plan
from ...ops.planning.registry import Call
from ...ops.planning.tensor import Shape, Tensor
from ..host.nodes import Declared, Node
from .choices import best_plan


def predicted_calls(node: Node, call: Call, session: Iterable[Node]) -> list[tuple[Call, Plan]]:
    """The distinct ones of the nodes of `session`, in the run in which `node` makes `call`."""
    sizes, plans = _Sizes(), dict[Hashable, tuple[Call, Plan]]()
    sizes.learn(node.inputs, call.inputs)
    waiting = list(session)
    # ORT does not create nodes in the order in which they run, so guessing is left for last.
    for may_guess in (False, False, True):
        unplanned = []
        for other in waiting:
            plan = None
            with contextlib.suppress(Exception):  # A real fault is reported when its node runs.
                shapes = sizes.shapes_of(other.inputs, may_guess)
                if (key := (id(other.op), other.form, shapes)) not in plans:
                    predicted = other.call(shapes, call.device)
                    plans[key] = predicted, best_plan(predicted)
                _, plan = plans[key]
            if plan:
                sizes.learn(other.outputs, plan.outputs)
            else:
                unplanned.append(other)
        waiting = unplanned
    return [*plans.values()]


class _Sizes:
    """The rewriter names a size as a product, "12*batch", or as a broadcast of two, "a|b"."""

    def __init__(self) -> None:
        self._shapes: dict[str, Shape] = {}
        self._named: dict[str, int] = {}
        self._typical: dict[bool, int] = {}
        """The first open size that was seen on a leading axis (True), and on any other."""

    def learn(self, values: Sequence[Declared], tensors: Sequence[Tensor]) -> None:
        for value, tensor in zip(values, tensors, strict=True):
            self._shapes[value.name] = shape = tuple(map(int, tensor.shape))
            for axis, (dim, size) in enumerate(zip(value.dims, shape, strict=False)):
                if isinstance(dim, str):
                    self._typical.setdefault(axis == 0, size)
                    self._name(dim, size)

    def shapes_of(self, values: Sequence[Declared], may_guess: bool) -> tuple[Shape, ...]:
        """An open size is guessed to be that of the operand it broadcasts with, or else typical.

        Raises LookupError for a size that is not known.
        """
        beside: dict[int, int] = {}

        def shape_of(value: Declared) -> Iterator[int]:
            known = self._shapes.get(value.name)
            for axis, dim in enumerate(value.dims):
                if isinstance(dim, str):
                    from_end = len(value.dims) - axis
                    guess = beside.get(from_end, self._typical.get(axis == 0))
                    dim = known[axis] if known else self._size_of(dim, guess if may_guess else None)
                    beside.setdefault(from_end, dim)
                yield dim

        return tuple(tuple(shape_of(v)) or self._shapes.get(v.name, ()) for v in values)

    def _name(self, dim: str, size: int) -> None:
        if not dim or self._named.setdefault(dim, size) != size:
            return
        factors = {factor: self._known(factor) for factor in dim.split("*")}
        unknown = [factor for factor, value in factors.items() if value is None]
        if len(unknown) == 1 and (rest := math.prod(v for v in factors.values() if v is not None)):
            self._named[unknown[0]] = size // rest
        for factor in filter(self._named.__contains__, factors):
            for member in factor.split("|"):  # Most likely none of them is 1.
                self._named.setdefault(member, self._named[factor])

    def _size_of(self, dim: str, guess: int | None) -> int:
        if dim in self._named:
            return self._named[dim]
        known = (self._known(factor) for factor in dim.split("*"))
        factors = [guess if size is None else size for size in known]
        if None in factors:
            raise LookupError(dim)
        return math.prod(size for size in factors if size is not None)

    def _known(self, factor: str) -> int | None:
        if factor.isdecimal():
            return int(factor)
        names = (factor, *factor.split("|"))
        return max((self._named[name] for name in names if name in self._named), default=None)
