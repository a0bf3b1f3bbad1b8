"""Trace how a chain of Reshapes, Transposes, Slices and the like rearranges a tensor's axes.

Each axis of the chain's result is a sequence of *runs* over the axes of its source. So every
spelling of one rearrangement ends in the same description, and a view may replace the chain.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import onnx_ir as ir

from ...ops.spec.node_format import View
from ..graph.dims import Dim, Dims, alternatives, dims_of, exact_quotient, product, static
from ..graph.layouts import permutation_of
from ..graph.values import RESHAPES, attribute_of, constant_of, standard_op
from ..shapes.arithmetic import slices_of

REARRANGING = (*RESHAPES, "Expand", "Gather", "Slice", "Split", "Tile", "Transpose")


class Run(NamedTuple):
    size: Dim
    axis: int | None
    """The source axis that it steps along, or None if it repeats the same elements."""
    stride: Dim = 1


Axis = tuple[Run, ...]
"""Outermost first. An axis of size 1 has no runs."""


@dataclass(frozen=True)
class Arrangement:
    source: Dims
    axes: tuple[Axis, ...]
    starts: tuple[int, ...]
    """Where the first element is, along each source axis."""

    @classmethod
    def of(cls, dims: Dims) -> Arrangement:
        axes = tuple(_joined([Run(dim, axis)]) for axis, dim in enumerate(dims))
        return cls(dims, axes, (0,) * len(dims))

    @property
    def dims(self) -> Dims:
        return tuple(product(run.size for run in axis) for axis in self.axes)

    def with_axis(self, index: int, runs: Iterable[Run]) -> Arrangement:
        return replace(self, axes=(*self.axes[:index], _joined(runs), *self.axes[index + 1 :]))

    def transposed(self, perm: Sequence[int]) -> Arrangement:
        return replace(self, axes=tuple(self.axes[axis] for axis in perm))

    @lru_cache(maxsize=256)  # noqa: B019 (every layer asks the same, and no graph is held)
    def reshaped(self, dims: Dims) -> Arrangement | None:
        """None unless each dim provably takes whole runs, or an exact part of one."""
        pending = list(reversed(_joined(run for axis in self.axes for run in axis)))
        axes = []
        for wanted in _in_terms_of(self.dims, dims):
            runs = []
            while wanted != 1 and pending:
                run = pending.pop()
                if (rest := exact_quotient(wanted, run.size)) is not None:
                    runs.append(run)
                    wanted = rest
                elif (inner := exact_quotient(run.size, wanted)) is not None:
                    runs.append(Run(wanted, run.axis, product((run.stride, inner))))
                    pending.append(run._replace(size=inner))
                    wanted = 1
                else:
                    return None
            if wanted != 1:
                return None
            axes.append(tuple(runs))
        return None if pending else replace(self, axes=tuple(axes))

    def expanded(self, dims: Dims) -> Arrangement | None:
        axes = ((),) * (len(dims) - len(self.axes)) + self.axes
        grown = tuple(a or _joined([Run(dim, None)]) for a, dim in zip(axes, dims, strict=True))
        result = replace(self, axes=grown)
        return result if result.dims == dims else None

    def sliced(self, index: int, start: int, size: Dim) -> Arrangement | None:
        if len(self.axes[index]) != 1:
            return None
        (run,), starts = self.axes[index], list(self.starts)
        if run.axis is None or not isinstance(run.stride, int):
            return None
        starts[run.axis] += start * run.stride
        return replace(self.with_axis(index, [run._replace(size=size)]), starts=tuple(starts))

    def after(self, value: ir.Value) -> Arrangement | None:
        """What `value` holds, if this is what the first input of its producer holds."""
        node, dims = value.producer(), dims_of(value)
        if node is None or dims is None or 0 in dims:
            return None
        op = standard_op(node)
        if op in RESHAPES:
            return self.reshaped(dims)
        if op == "Transpose":
            return None if (perm := permutation_of(node)) is None else self.transposed(perm)
        if op in ("Expand", "Tile"):
            return self.expanded(dims)
        if (cut := _cut(node, value, self.dims)) is None:
            return None
        part = self.sliced(*cut)
        return part and part.reshaped(dims)

    def as_view(self) -> View | None:
        """The view of the source that shows this, if it shows every element once."""
        whole = Arrangement.of(self.source).axes
        if any(self.starts) or any(axis and axis not in whole for axis in self.axes):
            return None
        units = (index for index, axis in enumerate(whole) if not axis)
        view = tuple(axis[0].axis if axis else next(units, None) for axis in self.axes)
        return view if len(set(view) - {None}) == len(whole) else None

    def as_columns(self) -> tuple[View, tuple[int, int]] | None:
        """For [B, heads, S, D]: a view of the source as [B, S, W], and the columns with them."""
        batch, heads, sequence, depth = self.axes
        match _joined((*heads, *depth)):
            case (Run(int(width), int(axis), 1),):
                starts = tuple(0 if i == axis else start for i, start in enumerate(self.starts))
                row = (Run(self.source[axis], axis),)
                view = Arrangement(self.source, (batch, sequence, row), starts).as_view()
                if view is not None:
                    return view, (self.starts[axis], self.starts[axis] + width)
        return None


def _in_terms_of(before: Dims, after: Dims) -> Dims:
    """A reshape keeps the number of elements. That settles one size, or all if none can grow."""
    old, new = (Counter(str(product(dims)).split("*")) for dims in (before, after))
    lost, found = (list(names.elements()) for names in (old - new, new - old))
    if any(name.isdigit() for name in lost + found) or any(new[name] > 1 for name in found):
        return after
    equal = {
        name: other
        for name in found
        for other in lost
        if len(found) == 1 or set(alternatives(name)) <= set(alternatives(other))
    }
    if len(equal) != len(found) or sorted(equal.values()) != sorted(lost):
        return after
    return tuple(
        dim if isinstance(dim, int) else product(equal.get(name, name) for name in dim.split("*"))
        for dim in after
    )


def _joined(runs: Iterable[Run]) -> Axis:
    """The same elements in the fewest runs."""
    joined: list[Run] = []
    for run in (run for run in runs if run.size != 1):
        if run.axis is None:
            run = run._replace(stride=0)
        if joined and joined[-1][1:] == (run.axis, product((run.size, run.stride))):
            run = run._replace(size=product((joined.pop().size, run.size)))
        joined.append(run)
    return tuple(joined)


def _cut(node: ir.Node, result: ir.Value, dims: Dims) -> tuple[int, int, int] | None:
    """The axis, start and size of the one range that a Slice, Split or Gather takes."""
    op, result_dims = standard_op(node), dims_of(result)
    if not dims or result_dims is None:
        return None
    axis = attribute_of(node, "axis", 0) % len(dims)
    length = dims[axis]
    if op == "Gather":
        index = constant_of(node.inputs[1])
        if index is not None and index.size == 1 and isinstance(length, int):
            return (axis, index.item() % length, 1) if -length <= index.item() < length else None
    elif op == "Split":
        parts = node.outputs[: node.outputs.index(result) + 1]
        if sizes := static((dims_of(part) or [None] * len(dims))[axis] for part in parts):
            return axis, sum(sizes[:-1]), sizes[-1]
    elif op == "Slice" and len(cuts := slices_of(node) or {}) == 1:
        ((axis, bounds),) = cuts.items()
        if (numbers := static((dims[axis], *bounds))) and numbers[-1] == 1:
            taken = range(numbers[0])[numbers[1] : numbers[2]]
            return axis, taken.start, len(taken)
    return None
