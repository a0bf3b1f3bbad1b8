"""What a model computes between attention's first product and its Softmax, as a tree of terms.

The tree simplifies itself wherever a mask is known, as it may be on one side of the diagonal.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, TypeAlias

import onnx_ir as ir

from ...ops.spec.program import ANCHOR
from ..contents.arrangements import Arrangement
from ..contents.origins import origins
from ..contents.triangles import Triangles
from ..graph.dims import Dims, broadcast, dims_of, exact_quotient, rank_of
from ..graph.layouts import identity
from ..graph.values import HALVES, given_inputs
from ..nodes.description import Operand
from ..nodes.elementwise import is_step, translate
from ..report import Refusal

_DEEPEST_MASK = 6
_FLOAT = int(ir.DataType.FLOAT)


@dataclass(frozen=True, eq=False)
class Applied:
    op: str
    args: tuple[Term, ...]
    attributes: Mapping[str, float | str] = field(default_factory=dict)


Term: TypeAlias = Applied | Operand | float | str
"""The only string is `ANCHOR`."""
Side: TypeAlias = Literal["lower", "upper"] | None


def is_ordinary(factor: float) -> bool:
    """Whether a scale can be inverted, or applied at another step, and stay in fp32's range."""
    return 2**-32 < abs(factor) < 2**32


def apply(op: str, *args: Term, **attributes: float | str) -> Term:
    """A step, or something simpler that equals it for any scores, NaN and infinities too."""
    if op in ("Add", "And", "Mul", "Or") and isinstance(args[0], float):
        args = args[::-1]
    match op, *args:
        case ("Add" | "Sub" | "Or", x, 0.0) | ("Mul" | "And", x, 1.0):
            return x
        case ("And", _, 0.0) | ("Or", _, 1.0):
            return args[1]
        case "Cast", x if attributes["to"] == _FLOAT:
            return x
        case "Cast", float(number) if number == -math.inf and attributes["to"] in HALVES:
            return number
        case "Div", x, float(divisor) if is_ordinary(divisor):
            return apply("Mul", x, 1 / divisor)
        case "LessOrEqual", float(left), float(right):
            return float(left <= right)
        case "Mul", Applied("Mul", (x, float(first))), float(second) if x == ANCHOR:
            if all(map(is_ordinary, (first, second, first * second))):
                return apply("Mul", x, first * second)
        case "Not", float(truth):
            return 1.0 - truth
        case "Where", float(condition), yes, no:
            return yes if condition else no
    return Applied(op, args, attributes)


@dataclass(frozen=True)
class Terms:
    """Turns a graph's values into terms, as they are on one side of the diagonal or on both."""

    triangles: Triangles
    dims: Dims
    """Of the scores."""
    folded_heads: int | None = None
    """How many heads the first of three axes holds, if the node sees them as an axis."""
    side: Side = None

    def through(self, members: Sequence[ir.Node], product: ir.Value, start: Term) -> Term:
        """The result of these steps, in which `product` is `start`."""
        inside = {product: start}

        def term_of(value: ir.Value) -> Term:
            return inside[value] if value in inside else self._like(node.outputs[0]).outside(value)

        for node in members:
            if node.op_type == "Reshape":
                inside[node.outputs[0]] = term_of(given_inputs(node)[0])
                if dims_of(node.outputs[0]) != self._like(node.outputs[0]).dims:
                    raise Refusal("its scores are reshaped, and not just to tell heads apart")
                continue
            if all(rank_of(v) != rank_of(node.outputs[0]) for v in node.inputs if v in inside):
                raise Refusal("a mask or bias is larger than its scores")
            term = self._like(node.outputs[0])._applied(node, term_of)
            dtype = node.outputs[0].dtype
            adds = node.op_type in ("Add", "Sub", "Sum") and term not in inside.values()
            if adds and dtype in HALVES:  # A large mask absorbs the score only if it is rounded.
                term = apply("Cast", term, to=int(dtype))
            inside[node.outputs[0]] = term
        return inside[members[-1].outputs[0]] if members else start

    def _like(self, scores: ir.Value) -> Terms:
        """A model may itself unfold the heads of its scores, to add a mask."""
        dims = unfolded(self.dims, self.folded_heads) if self.folded_heads else None
        is_unfolded = dims is not None and rank_of(scores) == len(dims)
        return replace(self, dims=dims, folded_heads=None) if dims and is_unfolded else self

    def outside(self, value: ir.Value, depth: int = 0) -> Term:
        """A value that does not depend on the product, with as little as possible to load."""
        if (number := self._number(value)) is not None:
            return number
        operand = self._operand(value)
        node = operand.value.producer()
        if operand.view is not None or node is None or depth == _DEEPEST_MASK or not is_step(node):
            return operand
        if not any(map(self.triangles.get, given_inputs(node))) and node.op_type != "And":
            return operand
        try:
            term = self._applied(node, lambda source: self.outside(source, depth + 1))
        except Refusal:
            return operand
        match term:
            case Applied("Where", (_, float(), float())):
                return term  # One choice between two numbers costs less than loading its result.
            case Applied("Add", (_, float(fill))) if fill == -math.inf:
                return term
        return operand if isinstance(term, Applied) else term

    def _applied(self, node: ir.Node, term_of: Callable[[ir.Value], Term]) -> Term:
        """An input that makes no difference to the numbers may still decide the shape."""
        inputs = given_inputs(node)
        _, step = translate(node, "result", lambda value: str(inputs.index(value)))
        terms = {arg: term_of(inputs[int(arg)]) for arg in step.args if isinstance(arg, str)}
        args = (terms[arg] if isinstance(arg, str) else arg for arg in step.args)
        result = apply(step.op, *args, **step.attributes)
        kept = (result, *result.args) if isinstance(result, Applied) else (result,)
        dropped = (inputs[int(arg)] for arg, term in terms.items() if term not in kept)
        if self.side != "upper" and not all(map(self._covers, dropped)):
            raise Refusal("a mask or bias is larger than its scores")
        return result

    def _covers(self, value: ir.Value) -> bool:
        dims = dims_of(value)
        return dims is not None and broadcast(self.dims, dims) == self.dims

    def _number(self, value: ir.Value) -> float | None:
        triangle = self.triangles.get(value)
        if triangle is None or not self._covers(value):
            return None
        if triangle.is_uniform:
            return float(triangle.lower)
        fits = self.side and (dims_of(value) or ())[-2:] == self.dims[-2:]
        return float(getattr(triangle, self.side or "")) if fits else None

    def _operand(self, value: ir.Value) -> Operand:
        """The earliest tensor that broadcasts as `value` does, when seen through a view."""
        for origin in origins(value):
            arrangement = self._as_seen(origin.arrangement)
            if arrangement and (view := arrangement.as_view()) is not None:
                while view and view[0] is None:
                    view = view[1:]
                return Operand(origin.value, None if view == identity(len(view)) else view)
        raise Refusal("a mask or bias has an unknown rank, or its heads cannot be told apart")

    def _as_seen(self, arrangement: Arrangement) -> Arrangement | None:
        """With heads on their own axis, and without the repeats that broadcasting makes anyway."""
        dims, own = self.dims, arrangement.dims
        if self.folded_heads:
            dims = unfolded(dims, self.folded_heads) or ()
            if len(own) == 3 and own[0] != 1:
                wanted = unfolded(own, self.folded_heads)
                if wanted is None or (separate := arrangement.reshaped(wanted)) is None:
                    return None
                arrangement = separate
        for index, dim in zip(reversed(range(len(arrangement.axes))), dims[::-1], strict=False):
            repeats = all(run.axis is None for run in arrangement.axes[index])
            if repeats and broadcast((dim,), (arrangement.dims[index],)) == (dim,):
                arrangement = arrangement.with_axis(index, ())
        return arrangement


def unfolded(dims: Dims, heads: int) -> Dims | None:
    """[B * heads, ...] as [B, heads, ...]."""
    batch = exact_quotient(dims[0], heads)
    return None if batch is None else (batch, heads, *dims[1:])
