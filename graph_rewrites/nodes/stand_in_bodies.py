"""What each stand-in computes, for a body."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from ...ops.spec.program import Program
from ...ops.spec.quantization import TABLE
from ..graph.builder import Builder
from .program_bodies import ProgramWriter, spell_table
from .stand_ins import TYPE_ATTRIBUTES

_FP32 = ir.DataType.FLOAT


def spell_out(op: Builder, op_type: str, x: ir.Value | None, **attributes: Any) -> ir.Value:
    """What a stand-in computes, in ops that every opset has."""
    source, target = map(attributes.pop, TYPE_ATTRIBUTES)
    assert x is not None
    if op_type == TABLE:
        return spell_table(op, x, to=target, **attributes)
    x = x if source == _FP32 else op.Cast(x, to=_FP32)
    if op_type == "Gelu":
        y = _gelu(op, x, **attributes)
    else:
        y = _normalised(op, x, op_type == "LayerNormalization", **attributes)
    return y if target == _FP32 else op.Cast(y, to=target)


def _gelu(op: Builder, x: ir.Value, approximate: str) -> ir.Value:
    if approximate == "tanh":
        cubic = op.Add(x, op.Mul(op.Pow(x, 3.0), 0.044715))
        curve = op.Tanh(op.Mul(cubic, math.sqrt(2 / math.pi)))
    else:
        curve = op.Erf(op.Div(x, math.sqrt(2)))
    return op.Mul(op.Mul(x, 0.5), op.Add(curve, 1.0))


def _normalised(
    op: Builder,
    x: ir.Value,
    centred: bool,
    axes: Sequence[int],
    epsilon: float,
    grouped: Sequence[int] = (),
    factor: str = "",
) -> ir.Value:
    """With `grouped`, the number and the size of the groups, `axes` are all but the batch.

    `factor` is the JSON of the program of that name.
    """
    if grouped:
        # A zero copies the size at its own position, so the spatial axes must not move.
        spatial = [0] * (len(axes) - 1)
        x = op.Reshape(op.Unsqueeze(x, axes=[2]), [0, *grouped, *spatial])
        x = _normalised(op, x, centred, [axis + 1 for axis in axes], epsilon, factor=factor)
        return op.Squeeze(op.Reshape(x, [0, math.prod(grouped), 1, *spatial]), axes=[2])
    if centred:
        x = op.Sub(x, op.ReduceMean(x, axes=axes))
    variance = op.ReduceMean(op.Pow(x, 2.0), axes=axes)
    if factor:
        return op.Mul(
            x, ProgramWriter(op, (), ()).run(Program.from_json(json.loads(factor)), variance)
        )
    return op.Div(x, op.Sqrt(op.Add(variance, epsilon)))
