"""Learn that two dims are equal because the model would fail in any run where they are not.

Exporters lose such facts. They cut a position table to the sequence's length and then add it, or
write a head count as -1 beside the sizes of another input. What is learnt also holds for the values
before the node that proves it, which the next sweep of inference sees.
"""

from __future__ import annotations

import onnx_ir as ir

from ..graph.dims import Dim, alternatives, broadcast, cancel, dims_of, product, static
from ..graph.values import attribute_of, input_of, is_op
from .arithmetic import listed_elements, slices_of


class EqualDims:
    """The simpler name of each derived dim that has one. The dims of inputs keep theirs."""

    def __init__(self, graph: ir.Graph) -> None:
        self._given = {dim for value in graph.inputs for dim in dims_of(value) or ()}
        self._simpler: dict[Dim, Dim] = {}
        self._asked_for: dict[Dim, str] = {}
        """For the length of a Slice from 0, its end, which the sliced axis may fall short of."""

    @staticmethod
    def of(graph: ir.Graph) -> EqualDims:
        if "equal_dims" not in graph.meta:
            graph.meta["equal_dims"] = EqualDims(graph)
        return graph.meta["equal_dims"]

    def __len__(self) -> int:
        return len(self._simpler)

    def simplest(self, dim: Dim) -> Dim:
        """The best name for a dim that inference has just derived."""
        if isinstance(dim, int):
            return dim
        members = alternatives(dim)
        for member in members:
            # A Slice that fell short of its end could not be broadcast against that end.
            end = self._asked_for.get(member)
            if end is not None and set(alternatives(end)) <= set(members):
                self._simpler[member] = end
        (dim,) = broadcast(*((self._simpler.get(member, member),) for member in members))
        return self._simpler.get(dim, dim)

    def learn_from(self, node: ir.Node) -> None:
        """Take in what a node, whose shapes are inferred, demands of its inputs."""
        source, result = dims_of(input_of(node, 0)), dims_of(node.outputs[0])
        if not source or not result:
            return
        if is_op(node, "Slice"):
            for axis, (start, end, step) in (slices_of(node) or {}).items():
                is_prefix = (start, step) == (0, 1) and end != result[axis]
                if is_prefix and isinstance(end, str) and (static([source[axis]]) or (0,))[0] > 1:
                    self._asked_for[result[axis]] = end
        elif (
            is_op(node, "MatMul", "MatMulInteger")
            and len(right := dims_of(node.inputs[1]) or ()) > 1
        ):
            self._equate(source[-1], right[-2], is_positive=False)
        elif is_op(node, "Reshape"):
            # A -1 has no solution in an empty tensor. Under `allowzero` it has, with the zeros
            # left out on both sides: that cancels them too, but says nothing of a dynamic -1.
            target = listed_elements(input_of(node, 1)) or ()
            is_positive = -1 in target
            if is_positive and attribute_of(node, "allowzero"):
                is_positive = isinstance(result[target.index(-1)], int)
            self._equate(product(source), product(result), is_positive)

    def _equate(self, derived: Dim, other: Dim, is_positive: bool) -> None:
        if derived == other or (solution := cancel(derived, other, is_positive)) is None:
            return
        unknown, value = solution
        if unknown not in self._given and (isinstance(value, int) or value in self._given):
            self._simpler.setdefault(unknown, value)
