"""What each op does with a rounding error. An op that is in no list is never trusted with one."""

from __future__ import annotations

import onnx_ir as ir

from ..graph.quantized import DEQUANTIZE
from ..graph.values import INTEGER_PRODUCTS, RESHAPES, WEIGHTED, is_op, producer_of
from ..shapes.foreign_ops import CONTRIB

REARRANGEMENTS = (
    *RESHAPES,
    *("Concat", "DepthToSpace", "Expand", "Identity", "SpaceToDepth", "Tile", "Transpose"),
)
"""Every element of their data is in their result, so rounding may come before them or after."""

SELECTIONS = ("Gather", "GatherElements", "GatherND", "Pad", "Slice", "Split", "Trilu", "Where")
"""They copy some elements of their data."""

BLENDS = (
    *("Abs", "Add", "Div", "Mul", "Neg", "Sub", "Sum", "RotaryEmbedding", DEQUANTIZE),
    *("AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool", "Resize", "Upsample"),
    *("ReduceMax", "ReduceMean", "ReduceMin"),
)
"""Given activations, they make one, with an error like theirs. A divisor is an exception."""

CLAMPS = ("Clip", "Max", "Min")

NORMS = ("GroupNormalization", "InstanceNormalization", "LayerNormalization", "RMSNormalization")
SQUASHES = ("Erf", "HardSigmoid", "Sigmoid", "Softmax", "Softsign", "Tanh")
RECTIFIERS = (
    *("Elu", "Gelu", "HardSwish", "LeakyRelu", "LRN", "Mish", "PRelu", "Relu", "Selu"),
    *("Softplus", "ThresholdedRelu"),
)

NARROWABLE = (*REARRANGEMENTS, *SELECTIONS, *BLENDS, *CLAMPS, *NORMS, *SQUASHES, *RECTIFIERS)
"""What may lie between products in fp16. ONNX Runtime's CUDA provider can run each in that type."""

BOUNDED = (*NORMS, *SQUASHES, "Cos", "Sin")
"""Their results are of order one, whatever they are given."""

STATISTICS = (
    *("CumSum", "Exp", "LogSoftmax", "LpNormalization", "Mean", "Pow", "Reciprocal", "Sqrt"),
    *("ReduceL1", "ReduceL2", "ReduceLogSumExp", "ReduceSum", "ReduceSumSquare"),
    *("ScatterElements", "ScatterND"),
)
"""They need fp32's range, but a small relative error stays small."""

CHOICES = ("ArgMax", "ArgMin", "NonMaxSuppression", "TopK")
DECISIONS = (*CHOICES, "NonZero", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
"""A small error changes their results only where it was nearly a tie."""

FOR_ITS_CACHE = "its cache is in fp32, and each step would convert all of it"
"""Why attention is kept in fp32."""

OBSERVERS = ("IsNaN", "Shape", "Size")
"""They take any type, and rounding does not change what they see."""


def is_product(node: ir.Node) -> bool:
    return is_op(node, *WEIGHTED, "Attention") or (is_op(node, "Einsum") and len(node.inputs) > 1)


def dynamic_product_scaled_by(node: ir.Node) -> ir.Node | None:
    """The product of a dynamically quantised tensor, if this node gives its sums their scale."""
    for cast in (producer_of(x, "Cast") for x in node.inputs if is_op(node, "Mul")):
        product = producer_of(cast.inputs[0], *INTEGER_PRODUCTS) if cast else None
        if product and producer_of(product.inputs[0], "DynamicQuantizeLinear"):
            return product
    return None


def is_grouped_attention(node: ir.Node) -> bool:
    """It has the type of its cache, and is spelled out only after the conversion."""
    return (node.domain, node.op_type) == (CONTRIB, "GroupQueryAttention")


def data_inputs(node: ir.Node) -> dict[int, ir.Value]:
    """The fp32 inputs that share the result's type, by position. A Resize's scales do not."""
    inputs = node.inputs[:1] if is_op(node, "Resize", "Upsample") else node.inputs
    return {index: value for index, value in enumerate(inputs) if value and is_fp32(value)}


def is_fp32(value: ir.Value) -> bool:
    return value.dtype == ir.DataType.FLOAT and isinstance(value.type, ir.TensorType)
