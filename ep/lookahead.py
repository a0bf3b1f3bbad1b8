"""Predicts the plans that a run will need, so that their kernels can compile together.

ORT reveals a node's shapes only when it runs the node. But one node's shapes give values to the
model's symbolic sizes, and each plan gives the shapes that its readers will see.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence

from ..ops.plan import Plan
from ..ops.registry import Call
from ..ops.tensor import Shape, Tensor
from .choices import best_plan
from .nodes import Declared, Node


def predicted_plans(node: Node, call: Call, session: Iterable[Node]) -> Iterator[Plan]:
    """Plans for the nodes of `session`, in the run in which `node` makes `call`."""
    shapes: dict[str, Shape] = {}
    sizes: dict[int | str, int] = {}

    def learn(values: Sequence[Declared], tensors: Sequence[Tensor]) -> None:
        for value, tensor in zip(values, tensors, strict=True):
            shapes[value.name] = tensor.shape
            pairs = zip(value.dims, tensor.shape, strict=False)
            sizes.update((dim, size) for dim, size in pairs if isinstance(dim, str) and dim)

    def shape_of(value: Declared) -> Shape:
        if value.name in shapes:
            return shapes[value.name]
        return tuple(dim if isinstance(dim, int) else sizes[dim] for dim in value.dims)

    learn(node.inputs, call.inputs)
    for other in session:
        plan = None
        # A wrong guess wastes a compile. A real fault is reported when its node runs.
        with contextlib.suppress(Exception):
            plan = best_plan(other.call([shape_of(value) for value in other.inputs], call.device))
        if plan:
            learn(other.outputs, plan.outputs)
            yield plan
