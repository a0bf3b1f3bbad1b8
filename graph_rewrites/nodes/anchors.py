"""The standard nodes that a custom node can be built around. Each describer may raise Refusal."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from ..contents.intended_rounding import rounds_on_purpose
from ..graph.values import standard_op
from ..report import require
from ..shapes.inference import schema_of
from .anchor import Anchor
from .product_anchors import gemm, matmul, matmul_integer
from .quantizing_anchors import dynamic_quantize
from .recurrent_anchors import recurrence
from .reduction_anchors import layer_norm, reduce, softmax
from .stand_ins import is_stand_in
from .window_anchors import conv, conv_integer, conv_transpose, pool

ANCHORS: dict[str, Callable[[ir.Node], Anchor]] = {
    "AveragePool": pool("average"),
    "Conv": conv,
    "ConvInteger": conv_integer,
    "ConvTranspose": conv_transpose,
    "DynamicQuantizeLinear": dynamic_quantize,
    "GRU": recurrence,
    "Gemm": gemm,
    "GlobalAveragePool": reduce("mean"),
    "GlobalMaxPool": reduce("max"),
    "LSTM": recurrence,
    "LayerNormalization": layer_norm,
    "LogSoftmax": softmax,
    "MatMul": matmul,
    "MatMulInteger": matmul_integer,
    "MaxPool": pool("max"),
    "RMSNormalization": layer_norm,
    "ReduceMax": reduce("max"),
    "ReduceMean": reduce("mean"),
    "ReduceMin": reduce("min"),
    "ReduceSum": reduce("sum"),
    "Softmax": softmax,
}


def is_anchor(node: ir.Node) -> bool:
    """Before opset 17, a LayerNormalization is a contrib op."""
    return standard_op(node) in ANCHORS and (is_stand_in(node) or schema_of(node) is not None)


def anchor_for(node: ir.Node) -> Anchor:
    """Describe a node that `is_anchor`. Raises Refusal."""
    if is_stand_in(node):
        return ANCHORS[node.op_type](node)
    schema = schema_of(node)
    assert schema is not None
    for name, attribute in node.attributes.items():
        given_type = getattr(schema.AttrType, attribute.type.name, None)
        is_valid = name in schema.attributes and schema.attributes[name].type == given_type
        require(is_valid, f"attribute {name!r} is invalid")
    require(not rounds_on_purpose(node), "its bias is so large that it rounds the result")
    return ANCHORS[node.op_type](node)
