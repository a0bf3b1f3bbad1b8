"""The body of a node that replaces others: those nodes, so that the model runs without a GPU."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from ...ops.spec.node_format import DOMAIN, IR_VERSION_WITH_OVERLOADS, OPSET_VERSION
from ..graph.bodies import BODY
from ..graph.builder import Builder
from ..graph.scopes import depth_of
from ..graph.values import is_op

_REPLACED = "replaced_"
"""Starts the overload of such a body. It marks the node in a saved model."""


def find_bodies(model: ir.Model) -> None:
    """Of the nodes that were put in a model before it was saved."""
    for node in model.graph.all_nodes():
        if node.domain == DOMAIN and node.overload.startswith(_REPLACED):
            node.meta[BODY] = model.functions.get(node.op_identifier())


class BodyWriter(Builder):
    """Copies nodes under names that do not vary, so that equal layers share one body."""

    def __init__(self, model: ir.Model, inputs: Sequence[ir.Value], place: ir.Node) -> None:
        super().__init__(model.opset_imports[""], depth_of(place.graph))
        self._model = model
        self._inputs = [ir.Value(name=f"input{index}") for index in range(len(inputs))]
        self.copies = dict(zip(inputs, self._inputs, strict=True))

    def copy(self, nodes: Sequence[ir.Node], constants: Mapping[ir.Value, np.ndarray]) -> None:
        for node in nodes:
            op_type, inputs, attributes = node.op_type, node.inputs, dict(node.attributes)
            if is_op(node, "CastLike"):  # Its second input need not be one of the op's.
                to = ir.AttrInt64("to", int(node.outputs[0].dtype or 0))
                op_type, inputs, attributes = "Cast", inputs[:1], attributes | {"to": to}
            operands = [
                v and (self.copies[v] if v in self.copies else constants[v]) for v in inputs
            ]
            count = max(index for index, value in enumerate(node.outputs, 1) if value.name)
            results = self.node(op_type, *operands, results=count, **attributes).outputs
            self.copies.update(zip(node.outputs, results, strict=False))

    def give_to(self, node: ir.Node, results: Sequence[ir.Value]) -> None:
        model, imports = self._model, {"": self.opset}
        outputs = [self.copies[value] for value in results]
        body = ir.Function(
            DOMAIN,
            node.op_type,
            graph=ir.Graph(self._inputs, outputs, nodes=self.nodes, opset_imports=imports),
            attributes=[ir.Attr(name, each.type, None) for name, each in node.attributes.items()],
        )
        saved = ir.serde.serialize_function(body).SerializeToString(deterministic=True)
        node.overload = body.overload = _REPLACED + hashlib.sha256(saved).hexdigest()[:16]
        node.meta[BODY] = model.functions.setdefault(body.identifier(), body)
        model.ir_version = max(model.ir_version, IR_VERSION_WITH_OVERLOADS)
        model.opset_imports.setdefault(DOMAIN, OPSET_VERSION)


def narrow_body(model: ir.Model, node: ir.Node) -> None:
    """For a node that is about to take and give fp16. It still computes in fp32."""
    body, fp32 = node.meta[BODY], ir.DataType.FLOAT
    op = BodyWriter(model, body.inputs, node)
    for formal, value in zip(body.inputs, node.inputs, strict=True):
        if value and value.dtype == fp32:
            op.copies[formal] = op.Cast(op.copies[formal], to=fp32)
    op.copy(list(body), {})
    for formal, value in zip(body.outputs, node.outputs, strict=True):
        if value.dtype == fp32:
            op.copies[formal] = op.Cast(op.copies[formal], to=ir.DataType.FLOAT16)
    op.give_to(node, body.outputs)
