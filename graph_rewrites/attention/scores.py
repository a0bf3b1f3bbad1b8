"""What a model computes between attention's first product and its Softmax, as a tree of terms.

The tree simplifies itself wherever a mask is known, as it may be on one side of the diagonal.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, TypeAlias

import onnx_ir as ir

from ...ops.spec.formulas import INTEGERS
from ...ops.spec.program import ANCHOR
from ...ops.spec.quantization import TABLE
from ...ops.spec.typed_steps import TYPE
from ..contents.triangles import Triangles
from ..graph.dims import Dims, broadcast, dims_of, product
from ..graph.values import HALVES, RESHAPES, given_inputs, is_op
from ..nodes.elementwise import is_step, translate
from ..nodes.movements import movements_of
from ..report import Refusal, require
from ..shapes.size_formulas import SizeFormulas

_DEEPEST_MASK = 6
_FLOAT = int(ir.DataType.FLOAT)


@dataclass(frozen=True, eq=False)
class Applied:
    op: str
    args: tuple[Term, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def reads_product(self) -> bool:
        return any(map(reads_product, self.args))


Term: TypeAlias = Applied | ir.Value | float | str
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
        case "Div", x, float(divisor) if is_ordinary(divisor) and TYPE not in attributes:
            return apply("Mul", x, 1 / divisor)
        case "LessOrEqual", float(left), float(right):
            return float(left <= right)
        case "Mul", Applied("Mul", (x, float(first))), float(second) if x == ANCHOR:
            if TYPE not in attributes and all(map(is_ordinary, (first, second, first * second))):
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
    """Of the product, with its leading axes as the last Reshape left them."""
    side: Side = None
    is_reshaped: bool = False

    @property
    def keeps_shape(self) -> bool:
        """The future's scores are broadcast with the past's, but only once they are complete."""
        return self.side != "upper" or self.is_reshaped

    def through(self, members: Sequence[ir.Node], first: ir.Value, start: Term) -> Term:
        """The result of these steps, in which `first` is `start`.

        A Reshape of the probabilities counts as one of the scores, since it keeps rows whole.
        """
        terms = replace(self, is_reshaped=any(is_op(node, *RESHAPES) for node in members))
        inside, outdated, term = {first: start}, set[ir.Value](), start

        def term_of(value: ir.Value) -> Term:
            require(value not in outdated, "its scores are used in two shapes at once")
            return inside[value] if value in inside else terms.outside(value)

        for node in members:
            result = node.outputs[0]
            if is_op(node, *RESHAPES):
                source = given_inputs(node)[0]
                term = terms._reshaped(term_of(source) if source in inside else term, node)
                terms = replace(terms, dims=(*(dims_of(result) or ())[:-2], *self.dims[-2:]))
                outdated.update(inside)
            else:
                term = terms._applied(node, term_of)
                adds = node.op_type in ("Add", "Sub", "Sum") and term not in inside.values()
                if adds and result.dtype in HALVES:  # Only rounding lets a mask absorb a score.
                    term = apply("Cast", term, to=int(result.dtype))
            inside[result] = term
        return term

    def outside(self, value: ir.Value, depth: int = 0) -> Term:
        """A value that does not depend on the product, with as little as possible to load."""
        require(dims_of(value) is not None, "the rank of a mask or bias is unknown")
        if (number := self._number(value)) is not None:
            return number
        operand = self._unrepeated(value)
        node = operand.producer()
        if node is None or depth == _DEEPEST_MASK or not is_step(node):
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
        counts = node.outputs[0].dtype in INTEGERS and step.op not in ("QuantizeLinear", TABLE)
        if counts and isinstance(result, Applied):
            raise Refusal("its scores pass through integers")
        kept = (result, *result.args) if isinstance(result, Applied) else (result,)
        dropped = (inputs[int(arg)] for arg, term in terms.items() if term not in kept)
        if self.keeps_shape and not all(map(self._covers, dropped)):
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

    def _unrepeated(self, value: ir.Value) -> ir.Value:
        """Without the axes that broadcasting against the scores adds anyway."""
        while (node := value.producer()) and is_op(node, "Expand", *RESHAPES):
            before, after = dims_of(node.inputs[0]), dims_of(value) or ()
            if before is None or broadcast(self.dims, before) != broadcast(self.dims, after):
                break
            if node.op_type != "Expand" and after != (*[1] * (len(after) - len(before)), *before):
                break
            value = given_inputs(node)[0]
        return value

    def _reshaped(self, term: Term, node: ir.Node) -> Term:
        before, after = (dims_of(value) or () for value in (node.inputs[0], node.outputs[0]))
        if product(after) == product(self.dims):  # So no operand has broadcast the product.
            before = self.dims
        # Of the number of matrices, their rows and their columns, any two settle the third.
        sizes = ((product(dims[:-2]), *dims[-2:]) for dims in (before, after))
        kept = sum(map(operator.eq, *sizes)) if len(after) > 1 else 0
        require(kept > 1, "its scores are reshaped along their queries or keys")
        if isinstance(term, float):
            return term
        require(reads_product(term), "its mask hides every score")
        (movement,) = movements_of(node, SizeFormulas())
        return Applied(movement.op, (term,), movement.attributes)


def reads_product(term: Term) -> bool:
    return term.reads_product if isinstance(term, Applied) else term == ANCHOR
