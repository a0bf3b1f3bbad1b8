"""The graph as fusion sees it: the values that a program can compute, and who reads each."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from ...ops.spec.formulas import INTEGERS
from ..graph.dims import dims_of, long_axes, rank_of
from ..graph.operands import widened_from
from ..graph.quantizers import is_dequantize
from ..graph.values import RESHAPES, is_op
from ..nodes.anchor import Anchor
from ..nodes.elementwise import is_step, tensor_inputs
from ..nodes.movements import VIEWS, Movement, movements_of, moves_data
from ..report import Refusal, Report
from ..shapes.size_formulas import SizeFormulas


class Dataflow:
    def __init__(
        self,
        graph: ir.Graph,
        anchors: Mapping[ir.Node, Anchor],
        reserved: Mapping[ir.Node, str],
        report: Report,
    ) -> None:
        """The graph must be sorted."""
        self.anchors = anchors
        self.values = [value for node in graph for value in node.outputs]
        self.position = {value: index for index, value in enumerate(self.values)}
        self.sources: dict[ir.Value, Sequence[ir.Value]] = {}
        """For each value that a step can compute, the tensors that the step reads."""
        self.movements: dict[ir.Value, Movement] = {}
        """Those steps that are not elementwise."""
        formulas = SizeFormulas()
        for node in graph:
            if node in anchors or node in reserved:
                continue
            if is_step(node):
                self.sources[node.outputs[0]] = tensor_inputs(node)
            elif moves_data(node):
                try:
                    self.movements.update(
                        zip(node.outputs, movements_of(node, formulas), strict=True)
                    )
                except Refusal as refusal:
                    if node.op_type not in RESHAPES:
                        report.leave_alone(node, refusal)
        self.sources |= {value: movement.tensors for value, movement in self.movements.items()}

        self.readers: dict[ir.Value, list[ir.Value | None]] = defaultdict(list)
        """The steps that read a value, and None for each other reader."""
        for value in reversed(self.values):
            others = [use for use in value.uses() if not self._is_read_by_step(value, use.node)]
            self.readers[value] += [None] * (len(others) + value.is_graph_output())
            # A step that nothing reads is a part of another, as the Slices of a roll are.
            for source in self.sources.get(value, ()) if self.readers[value] else ():
                self.readers[source].append(value)

        self.unclaimed = set(self.sources)
        """The steps that follow no anchor in its epilogue."""
        self.awaited: set[ir.Value] = set()
        """The views that cost their readers nothing, and so are left to them."""
        for value in filter(self.is_view_or_repeat, reversed(self.values)):
            if not value.is_graph_output() and all(map(self._awaits, value.consumers())):
                self.awaited.add(value)

    def op_of(self, value: ir.Value) -> str:
        node = value.producer()
        return self.movements[value].op if value in self.movements else node.op_type if node else ""

    def is_view(self, value: ir.Value) -> bool:
        return value in self.movements and self.movements[value].op in VIEWS

    def is_view_or_repeat(self, value: ir.Value) -> bool:
        return value in self.movements and self.movements[value].op in (*VIEWS, "Tile")

    def is_free_view(self, value: ir.Value) -> bool:
        """Whether each reader may repeat it. Strides cannot merge axes that were pulled apart."""
        if not self.is_view(value):
            return False
        (source,) = self.sources[value]
        before, after = (len(long_axes(dims_of(each) or ())) for each in (source, value))
        merges = self.op_of(value) in RESHAPES and after < before
        return not (merges and self.is_view(source) and self.op_of(source) not in RESHAPES)

    def widens(self, value: ir.Value) -> bool:
        """Whether it is a Cast to fp32 or a DequantizeLinear, which is part of a load."""
        is_wider = widened_from(value) is not None or is_dequantize(value.producer())
        return value in self.unclaimed and is_wider

    def is_left_to_readers(self, value: ir.Value) -> bool:
        """Whether it need not be stored, since each reader can dequantise as it loads."""

        def loads(node: ir.Node, index: int) -> bool:
            if anchor := self.anchors.get(node):
                return index == 0 and (anchor.takes_prologue or anchor.op.dequantizes_input)
            return is_op(node, "Shape") or node.outputs[0] in self.sources

        source = value
        while self.is_free_view(source):
            (source,) = self.sources[source]
        is_free = is_dequantize(source.producer()) and not value.is_graph_output()
        return is_free and all(loads(*use) for use in value.uses())

    def counts(self, value: ir.Value) -> bool:
        """Whether it is arithmetic on a vector of integers, such as lengths or positions."""
        is_arithmetic = value not in self.movements or self.op_of(value) == "Range"
        return is_arithmetic and value.dtype in INTEGERS and rank_of(value) in (0, 1)

    def _awaits(self, node: ir.Node) -> bool:
        if node in self.anchors:
            return self.anchors[node].op.takes_any_view
        return is_op(node, "Shape") or self.awaited.issuperset(node.outputs)

    def _is_read_by_step(self, value: ir.Value, node: ir.Node) -> bool:
        """As its data. A size counts as read otherwise, since the step may stay a standard node."""
        if node.outputs[0] not in self.sources:
            return False
        return self.op_of(node.outputs[0]) == "Roll" or value in self.sources[node.outputs[0]]
