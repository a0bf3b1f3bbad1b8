"""A step that moves data, spelled in standard ONNX at the model's opset."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from ...ops.spec.program import Size, Step
from ..graph.builder import Builder
from ..graph.quantized import DEQUANTIZE, Packing
from .dequantizers import spell_dequantizer

_END = 2**63 - 1


def spell_movement(
    op: Builder, step: Step, dtype: np.dtype, read: Callable[[str], ir.Value]
) -> ir.Value:
    """`dtype` is that of its result, and `read` gives the program's earlier values."""

    def vector(size: Any) -> Any:
        if not isinstance(size, Size):
            return [size]
        if size.op == "Dim":
            return op.Gather(op.Shape(read(str(size.args[0]))), [size.args[1]])
        left, right = map(vector, size.args)
        if size.op in ("Max", "Min"):  # These took no integers before opset 12.
            return op.Where(op("Greater" if size.op == "Max" else "Less", left, right), left, right)
        return op(size.op, left, right)

    def scalar(size: Any, dtype: np.dtype) -> Any:
        if not isinstance(size, Size):
            return np.array(size, dtype)
        return op.Cast(op.Reshape(vector(size), []), to=ir.DataType.from_numpy(dtype))

    def argument(value: Any) -> Any:
        is_computed = isinstance(value, tuple) and any(isinstance(each, Size) for each in value)
        return op.Concat(*map(vector, value), axis=0) if is_computed else value

    tensors, given = (
        list(map(read, step.names)),
        {n: argument(v) for n, v in step.attributes.items()},
    )
    if step.op == DEQUANTIZE:
        return spell_dequantizer(op, tensors, Packing(**given), ir.DataType.from_numpy(dtype))
    if step.op == "Range":
        return op.Range(*(scalar(given[name], dtype) for name in ("start", "limit", "delta")))
    if step.op == "ConstantOfShape":
        fill = ir.tensor(np.array([given["value"]], dtype))
        return op.ConstantOfShape(given["shape"], value=fill)
    if step.op == "Trilu":
        given["k"] = scalar(given["k"], np.dtype(np.int64))
    if step.op == "Roll":
        ranges = (given["start"], _END), (0, given["start"])
        parts = (op.Slice(*tensors, starts=[a], ends=[b], axes=[given["axis"]]) for a, b in ranges)
        return op.Concat(*parts, axis=given["axis"])
    if step.op == "Select":
        return op.Gather(*tensors, given["index"], axis=given["axis"])
    if step.op == "Split":
        part, parts = given.pop("part"), given.pop("parts", 0)
        counted = {"num_outputs": parts} if parts and op.opset >= 18 else {}
        count = parts or len(step.attributes["split"])
        return op.node("Split", *tensors, results=count, **given, **counted).outputs[part]
    if step.op == "Resize":
        return _resize(op, *tensors, **given)
    if "constant_value" in given:
        fill = given.pop("constant_value")
        given |= (
            {"constant_value": np.array(fill, dtype)} if op.opset > 10 else {"value": float(fill)}
        )
    return op(step.op, *tensors, **given)


def _resize(op: Builder, x: ir.Value, scales: Any = (), **given: Any) -> ir.Value:
    scales = np.array(scales, np.float32)
    if op.opset < 11:
        return op(
            "Resize" if op.opset == 10 else "Upsample", x, scales, mode=given.get("mode", "nearest")
        )
    unused = np.zeros(0, np.float32) if op.opset < 13 else None  # They cannot be omitted.
    return op.Resize(x, unused, scales if scales.size else unused, **given)
