"""Retype a model's 16-bit floats as fp32, in which ONNX Runtime's CPU provider has every op."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ..graph.values import HALVES, graphs_in, values_in

_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")


def widen(model: ir.Model) -> dict[str, np.dtype]:
    """Return the type that each changed tensor had. Shapes stay, but roundings are lost."""
    before = {graph: _widen(graph) for graph in graphs_in(model)}
    return {name: dtype for graph in model.graphs() for name, dtype in before[graph].items()}


def _widen(graph: ir.Graph) -> dict[str, np.dtype]:
    before = {}
    for value in values_in(graph):
        dtype = value.dtype if value.const_value is None else value.const_value.dtype
        if dtype is not None and dtype in HALVES:
            before[value.name or ""] = dtype.numpy()
            value.dtype = ir.DataType.FLOAT
            if value.const_value is not None:
                value.const_value = _in_fp32(value.const_value)
    for node in graph:
        for name, attribute in list(node.attributes.items()):
            if node.domain or attribute.is_ref():
                continue
            if name in _TYPE_ATTRIBUTES and attribute.value in HALVES:
                made = attribute.value
                node.attributes[name] = ir.AttrInt64(name, ir.DataType.FLOAT)
            elif attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype in HALVES:
                made = attribute.value.dtype
                node.attributes[name] = ir.AttrTensor(name, _in_fp32(attribute.value))
            else:
                continue
            before[node.outputs[0].name or ""] = ir.DataType(made).numpy()
    return before


def _in_fp32(tensor: ir.TensorProtocol) -> ir.Tensor:
    return ir.Tensor(tensor.numpy().astype(np.float32), name=tensor.name)
