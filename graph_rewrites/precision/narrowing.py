"""Give a region's nodes and values the type fp16, with Casts where it meets the rest."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ..graph.operands import widened_from
from ..graph.origins import NARROWED
from ..graph.rounding import rounded
from ..graph.values import (
    add_constant,
    constant_of,
    discard_unread,
    given_inputs,
    is_op,
    successor_of,
    unique_name,
)
from ..nodes.stand_ins import TYPE_ATTRIBUTES, is_stand_in
from ..standard.no_ops import bypass
from .op_kinds import OBSERVERS, data_inputs, is_fp32
from .region import Region

_FP16, _FP32 = ir.DataType.FLOAT16, ir.DataType.FLOAT


def narrow(graph: ir.Graph, region: Region) -> dict[ir.Value, ir.Value]:
    """Return the fp16 version of each narrowed value that is no constant.

    Inputs, outputs and subgraphs keep their types. The region's activations gain their copies.
    """
    return _Narrower(graph, region).run()


class _Narrower:
    def __init__(self, graph: ir.Graph, region: Region) -> None:
        self.graph, self.region = graph, region
        self.halves: dict[ir.Value, ir.Value] = {}

    def run(self) -> dict[ir.Value, ir.Value]:
        for node in list(self.graph):
            inputs = node.inputs
            if node in self.region.nodes:
                self.convert(node)
            else:
                self.read_narrow_inputs(node)
            discard_unread(*(value for value in inputs if value and value.is_initializer()))
        discard_unread(*self.halves)
        return {wide: half for wide, half in self.halves.items() if half.producer()}

    def convert(self, node: ir.Node) -> None:
        """A Cast back to fp32 takes the place of each result. Most of them end up unread."""
        for index, value in data_inputs(node).items():
            node.replace_input_with(index, self.half_of(value, node))
        for name in TYPE_ATTRIBUTES if is_stand_in(node) else ():
            node.attributes[name] = ir.AttrInt64(name, _FP16)
        for half in filter(is_fp32, node.outputs):
            wide = successor_of(half, NARROWED)
            half.type = ir.TensorType(_FP16)
            self.graph.insert_after(node, ir.node("Cast", [half], {"to": _FP32}, outputs=[wide]))
            self.halves[wide] = half
            for group in (self.region.activations, self.region.narrow):
                if half in group:
                    group.add(wide)

    def read_narrow_inputs(self, node: ir.Node) -> None:
        """Each reader gets a Cast of its own, since a shared one could not be fused."""
        if is_op(node, "Cast") and node.outputs[0].dtype == _FP16:
            source = given_inputs(node)[0]
            if source in self.halves or source in self.region.narrow:
                bypass(node, self.half_of(source, node))
            return
        for index, value in enumerate(node.inputs):
            if value is not None and value in self.region.narrow:
                half = self.half_of(value, node)
                takes_half = is_op(node, "Cast", *OBSERVERS)
                node.replace_input_with(index, half if takes_half else self.cast(half, _FP32, node))

    def half_of(self, value: ir.Value, reader: ir.Node) -> ir.Value:
        if value not in self.halves:
            source = widened_from(value)
            if (array := constant_of(value)) is not None:
                array = rounded(array, np.dtype(np.float16))
                self.halves[value] = add_constant(self.graph, f"{value.name}_fp16", array)
            elif source and source.dtype == _FP16:
                self.halves[value] = source
            else:
                self.halves[value] = self.cast(value, _FP16, reader)
        return self.halves[value]

    def cast(self, value: ir.Value, dtype: ir.DataType, reader: ir.Node) -> ir.Value:
        name = unique_name(self.graph, f"{value.name}_fp{dtype.bitwidth}")
        result = ir.Value(name=name, type=ir.TensorType(dtype), shape=value.shape)
        self.graph.insert_before(reader, ir.node("Cast", [value], {"to": dtype}, outputs=[result]))
        self.region.activations.add(result)
        return result
