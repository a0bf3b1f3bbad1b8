"""The ops that quantise as a model runs, and the edits that make a yardstick of such a model."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from ...graph_rewrites.graph.builder import Inserter
from ...graph_rewrites.graph.values import add_constant, constant_of, given_inputs, input_of

_QUANTIZERS = {
    **dict.fromkeys(("QuantizeLinear", "DynamicQuantizeLinear"), 0),
    **dict.fromkeys(("DynamicQuantizeLSTM", "DynamicQuantizeMatMul", "QLinearConcat"), 0),
    **dict.fromkeys(("QLinearAveragePool", "QLinearGlobalAveragePool", "QLinearReduceMean"), 3),
    **dict.fromkeys(("QLinearLeakyRelu", "QLinearSigmoid", "QLinearSoftmax"), 3),
    **dict.fromkeys(("QLinearAdd", "QLinearConv", "QLinearMatMul", "QLinearMul"), 6),
    **dict.fromkeys(("QGemm", "QLinearWhere"), 7),
}
"""The input that moves each one's result across a step: its float, or else its result's scale."""

_SENSITIVE = _QUANTIZERS | dict.fromkeys(
    ("Attention", "Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul", "Round"), 0
)

_WEIGHTS = {
    **dict.fromkeys(("ConvInteger", "MatMulInteger"), (1, 3)),
    **dict.fromkeys(("QGemm", "QLinearConv", "QLinearMatMul"), (3, 5)),
    "DynamicQuantizeMatMul": (1, 3),
    "MatMulIntegerToFloat": (1, 5),
    "QAttention": (1, 7),
}
"""The inputs that hold an integer product's weight and its zero point."""


def is_quantized(model: ir.Model) -> bool:
    """Whether it rounds activations. Quantised weights alone are as exact as any others."""
    return any(n.op_type in _QUANTIZERS and _is_computed(n) for n in model.graph.all_nodes())


def add_jitter(model: ir.Model, size: float) -> None:
    """Make each run of an fp32 model round as another correct implementation might.

    What enters a quantiser or a product is off by about `size` of itself, at random. Half of that
    is the same for all its elements, as when a scale is rounded.
    """
    bounds = {"low": 1 - size / math.sqrt(2), "high": 1 + size / math.sqrt(2)}
    for seed, node in enumerate(list(model.graph.all_nodes())):
        if node.op_type not in _SENSITIVE or not _is_computed(node):
            continue
        value = input_of(node, index := _SENSITIVE[node.op_type])
        if value is None or value.dtype not in (None, ir.DataType.FLOAT):
            continue
        op = Inserter(node)
        for offset, like in enumerate([value, op.constant(np.zeros((), np.float32))], 1):
            factors = op.RandomUniformLike(like, **bounds, seed=float(2 * seed + offset))
            value = op.Mul(value, factors)
        node.replace_input_with(index, value)


def make_weights_unsigned(model: ir.Model) -> bool:
    """On x86 without VNNI, ONNX Runtime saturates the sums of uint8 times int8, but not of uint8.

    Returns whether any weight changed.
    """
    changed = False
    for node in model.graph.all_nodes():
        if node.op_type not in _WEIGHTS or not _reads_unsigned(node):
            continue
        indices = _WEIGHTS[node.op_type]
        arrays = [constant_of(input_of(node, index)) for index in indices]
        signed = [array for array in arrays if array is not None and array.dtype == np.int8]
        if len(signed) == len(indices):
            assert node.graph is not None
            for index, array in zip(indices, signed, strict=True):
                shifted = np.asarray(array.view(np.uint8) ^ np.uint8(128))
                node.replace_input_with(index, add_constant(node.graph, "unsigned", shifted))
            changed = True
    return changed


def _reads_unsigned(node: ir.Node) -> bool:
    """Where the first factor's type is not stated, its zero point shows it."""
    types = {value.dtype for value in (input_of(node, 0), input_of(node, 2)) if value}
    return ir.DataType.INT8 not in types


def _is_computed(node: ir.Node) -> bool:
    return any(constant_of(value) is None for value in given_inputs(node))
