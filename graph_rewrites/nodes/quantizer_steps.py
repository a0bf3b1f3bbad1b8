"""QuantizeLinear and DequantizeLinear as steps, and the arithmetic that a body has for each.

Unlike the ops themselves, that arithmetic runs at any opset and on either provider. Nor does ONNX
Runtime see patterns in it, which it would round in other ways.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ...ops.spec.program import Argument, Step
from ...ops.spec.quantization import QUANTIZED, ROUNDER
from ..graph.builder import Builder
from ..graph.dims import rank_of
from ..graph.quantizers import FLOAT8S, is_quantize, parameter_shape
from ..graph.values import FLOATS, attribute_of, given_inputs, input_of, may_be_nonzero
from .description import Operation, Source

_FP32 = ir.DataType.FLOAT


def is_supported(node: ir.Node) -> bool:
    """Whether a step can compute this quantiser, once its parameters broadcast."""
    if len(node.inputs) not in (2, 3) or None in node.inputs[:2] or parameter_shape(node) is None:
        return False
    x, scale, *zero = given_inputs(node)
    real, stored = (x, node.outputs[0]) if is_quantize(node) else (node.outputs[0], x)
    if real.dtype not in FLOATS or scale.dtype not in FLOATS:
        return False
    if attribute_of(node, "precision", 0) not in (0, _FP32):
        return False
    if any(each.dtype != stored.dtype for each in zero):
        return False
    if stored.dtype in FLOAT8S:
        return bool(attribute_of(node, "saturate", 1)) and not may_be_nonzero(input_of(node, 2))
    if stored.dtype == ir.DataType.INT32:
        return stored is x and not may_be_nonzero(input_of(node, 2))
    return stored.dtype in QUANTIZED


def broadcasts(node: ir.Node) -> bool:
    """Whether its parameters already lie along the right axis, and add none to the result."""
    x, *parameters = given_inputs(node)
    are_scalars = all(rank_of(each) == 0 for each in parameters)
    return parameter_shape(node) in ((), (-1,)) and (are_scalars or bool(rank_of(x)))


def arguments_of(node: ir.Node) -> list[ir.Value]:
    """Without a zero point of 0."""
    return given_inputs(node)[: 3 if may_be_nonzero(input_of(node, 2)) else 2]


def translate_quantizer(
    node: ir.Node, result: str, sources: Sequence[Source], args: Sequence[Argument]
) -> tuple[Operation, Step]:
    """`sources` and `args` are its `arguments_of`, for the body and for the program."""
    source, target = given_inputs(node)[0].dtype, node.outputs[0].dtype
    assert source is not None and target is not None
    if is_quantize(node):
        attributes = {"to": int(target)}
    else:
        attributes = {"float8": int(source)} if source in FLOAT8S else {}
    operation = Operation(result, arithmetic_of(node), tuple(sources))
    return operation, Step(node.op_type, tuple(args), attributes)


def arithmetic_of(node: ir.Node) -> _Quantize | _Dequantize:
    dtype, types = node.outputs[0].dtype, tuple(value.dtype for value in arguments_of(node))
    assert dtype is not None
    return (_Quantize if is_quantize(node) else _Dequantize)(types, dtype)


def spell_quantizer(op: Builder, step: Step, args: Sequence[ir.Value]) -> ir.Value:
    """A step, on arguments in fp32."""
    kind = _Quantize if step.op == "QuantizeLinear" else _Dequantize
    return kind((_FP32,) * len(args), ir.DataType(step.attributes.get("to", _FP32))).write(
        op, *args
    )


@dataclass(frozen=True)
class _Arithmetic:
    types: tuple[ir.DataType | None, ...]
    result_type: ir.DataType

    def widened(self, op: Builder, inputs: Sequence[ir.Value]) -> list[ir.Value]:
        pairs = zip(inputs, self.types, strict=True)
        return [x if dtype == _FP32 else op.Cast(x, to=_FP32) for x, dtype in pairs]


class _Quantize(_Arithmetic):
    def write(self, op: Builder, *inputs: ir.Value) -> ir.Value:
        x, scale, *zero = self.widened(op, inputs)
        y = op.Div(x, scale)
        if self.result_type not in FLOAT8S:
            limits = np.iinfo(self.result_type.numpy())
            low, high = float(limits.min), float(limits.max)
            y = op.Sub(op.Add(y, ROUNDER), ROUNDER)  # Opset 10 has no Round.
            y = op.Add(y, *zero) if zero else y
            y = op.Min(op.Where(op.Greater(y, low), y, low), high)  # NaN becomes the lowest.
        return op.Cast(y, to=self.result_type)


class _Dequantize(_Arithmetic):
    def write(self, op: Builder, *inputs: ir.Value) -> ir.Value:
        q, scale, *zero = self.widened(op, inputs)
        y = op.Mul(op.Sub(q, *zero) if zero else q, scale)
        return y if self.result_type == _FP32 else op.Cast(y, to=self.result_type)
