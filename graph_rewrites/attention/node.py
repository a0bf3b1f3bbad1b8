"""A FusedAttention node: its attributes, and the same computation in standard ONNX."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from ...ops.kernels.attention import ATTENTION
from ...ops.spec.node_format import View
from ...ops.spec.program import ANCHOR, Argument, Program, Step, input_name, step_name
from ..graph.builder import Builder
from ..graph.dims import Dim, rank_of
from ..graph.layouts import HEADS_FIRST, identity
from ..nodes.description import Fusion, Operand
from ..precision.overflow import SHOWS_OVERFLOW
from .programs import Scores

_FLOAT, _BOOL = ir.DataType.FLOAT, ir.DataType.BOOL
_LOGIC = ("And", "Not", "Or")
_LOWEST = float(np.finfo(np.float32).min)
_TESTS = ("Equal", "Greater", "GreaterOrEqual", "IsNaN", "Less", "LessOrEqual")


@dataclass(frozen=True)
class Factor:
    """Where q, k or v is read."""

    operand: Operand
    columns: tuple[int, int] | None
    heads: Dim
    repeats: int
    """How many query heads share each of its heads."""

    @property
    def rank(self) -> int:
        view = self.operand.view or identity(rank_of(self.operand.value) or 0)
        return 4 if self.columns else len(view)


@dataclass(frozen=True)
class Attention:
    factors: tuple[Factor, Factor, Factor]
    scores: Scores
    guard: ir.Node | None
    head_size: int
    merged_width: int | None
    """The size of the output's last axis, if that holds all the heads."""
    result: ir.Value
    """The value that the node computes."""
    output_view: View | None

    @property
    def zero_masked_rows(self) -> bool:
        """Only those: a row is also NaN if a query or a key has overflowed."""
        return self.guard is not None and SHOWS_OVERFLOW in self.guard.meta

    @property
    def zero_nan_rows(self) -> bool:
        return self.guard is not None and not self.zero_masked_rows

    @property
    def operands(self) -> list[Operand]:
        return [*(factor.operand for factor in self.factors), *self.scores.operands]

    def fusion(self) -> Fusion:
        columns = [factor.columns and list(factor.columns) for factor in self.factors]
        attributes = {
            "columns": any(columns) and columns,
            "head_size": any(columns) and self.head_size,
            "scores": self.scores.program,
            "causal": self.scores.causal,
            "future": self.scores.future,
            "visible": self.scores.visible,
            "zero_nan_rows": self.zero_nan_rows,
            "zero_masked_rows": self.zero_masked_rows,
            "merge_heads": self.merged_width is not None,
        }
        ranks = [factor.rank for factor in self.factors]
        body = _Body(
            self,
            tuple(operand.value.dtype for operand in self.operands),
            self.result.dtype or _FLOAT,
            key_rank=ranks[1],
            last_axis=max(ranks[:2]) - 1,
            heads=tuple((factor.heads, factor.repeats) for factor in self.factors),
            merged_width=self.merged_width,
        )
        return Fusion(
            ATTENTION,
            {name: value for name, value in attributes.items() if value},
            body,
            [operand.view for operand in self.operands],
            [self.output_view],
        )


@dataclass(frozen=True)
class _Body:
    """It computes in fp32, as the kernel does. The compared fields are what the config lacks."""

    attention: Attention = field(compare=False)
    input_types: tuple[ir.DataType | None, ...]
    result_type: ir.DataType
    key_rank: int
    last_axis: int
    heads: tuple[tuple[Dim, int], ...]
    merged_width: int | None

    def write(self, op: Builder, *inputs: ir.Value) -> ir.Value:
        attention, programs, axis = self.attention, self.attention.scores, self.last_axis
        scope = _Scope(op, inputs, self.input_types)
        q, k, v = (
            _by_heads(op, scope.read(input_name(index)), factor, attention.head_size)
            for index, factor in enumerate(attention.factors)
        )
        *leading, rows, columns = range(self.key_rank)
        products = op.MatMul(q, op.Transpose(k, perm=[*leading, columns, rows]))
        scope.values[ANCHOR] = products, _FLOAT
        scores = scope.run(programs.program)
        if is_future := programs.causal and _future_keys(op, products, axis):
            future = scope.run(programs.future) if programs.future else -np.inf
            scores = op.Where(is_future, future, scores)
        weights = op.Softmax(scores, axis=axis)
        if attention.zero_nan_rows:
            weights = op.Where(op.IsNaN(weights), 0.0, weights)
        if attention.zero_masked_rows:
            weights = op.Where(op.Less(op.ReduceMax(scores, axes=[axis]), _LOWEST), 0.0, weights)
        if programs.visible:
            visible = op.Expand(scope.run(programs.visible), op.Shape(scores))
            if is_future:
                visible = op.Where(is_future, 0.0, visible)
            weights = op.Where(op.Cast(op.ReduceMax(visible, axes=[axis]), to=_BOOL), weights, 0.0)
        result = op.MatMul(weights, v)
        if self.merged_width is not None:
            result = op.Reshape(op.Transpose(result, perm=HEADS_FIRST), [0, 0, self.merged_width])
        return result if self.result_type == _FLOAT else op.Cast(result, to=self.result_type)


class _Scope:
    """Writes programs. Their booleans are numbers, so it casts where ONNX minds the difference."""

    def __init__(self, op: Builder, inputs: Sequence[ir.Value], types: Sequence[Any]) -> None:
        self.op = op
        typed = zip(inputs, types, strict=True)
        self.values = {input_name(index): pair for index, pair in enumerate(typed)}

    def read(self, arg: Argument, dtype: ir.DataType = _FLOAT) -> Any:
        if not isinstance(arg, str):
            return float(arg) if dtype == _FLOAT else np.array(arg, dtype.numpy())
        value, own = self.values[arg]
        return value if own == dtype else self.op.Cast(value, to=dtype)

    def run(self, program: Program) -> ir.Value:
        name = ANCHOR
        for index, step in enumerate(program.steps):
            dtype = _BOOL if step.op in _LOGIC + _TESTS else step.attributes.get("to", _FLOAT)
            self.values[name := step_name(index)] = self._step(step), dtype
        return self.read(name)

    def _step(self, step: Step) -> ir.Value:
        truths = len(step.args) if step.op in _LOGIC else int(step.op == "Where")
        args = [self.read(a, _BOOL if i < truths else _FLOAT) for i, a in enumerate(step.args)]
        if step.op == "Clip":
            return self.op.Clip(args[0], min=args[1], max=args[2])
        if step.op == "Cast":
            return self.op.Cast(args[0], to=step.attributes["to"])
        return self.op(step.op, *args, **step.attributes)


def _by_heads(op: Builder, value: ir.Value, factor: Factor, head_size: int) -> ir.Value:
    if factor.columns:
        start, stop = factor.columns
        value = op.Slice(value, starts=[start], ends=[stop], axes=[2])
        value = op.Reshape(value, [0, 0, int(factor.heads), head_size])
        value = op.Transpose(value, perm=HEADS_FIRST)
    if factor.repeats > 1:
        value = op.Gather(value, np.arange(int(factor.heads)).repeat(factor.repeats), axis=1)
    return value


def _future_keys(op: Builder, scores: ir.Value, last_axis: int) -> ir.Value:
    """NonZero counts in every opset, which Range and Trilu do not."""
    shape, one = op.Shape(scores), ir.tensor(np.ones(1, np.float32))
    rows, columns = (
        op.NonZero(op.ConstantOfShape(op.Gather(shape, [axis]), value=one))
        for axis in (last_axis - 1, last_axis)
    )
    return op.Greater(columns, op.Transpose(rows))
