"""A FusedAttention node: its attributes, and the same computation in standard ONNX."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from ...ops.node_format import View
from ...ops.program import ANCHOR, Argument, Program, Step, input_name, step_name
from ..graph.dims import Dim, rank_of
from ..graph.views import HEADS_FIRST, identity
from ..nodes.description import Fusion, Operand, Operation, Source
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

    def fusion(self, opset: int) -> Fusion:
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
        return Fusion(
            {name: value for name, value in attributes.items() if value},
            _Body(self, opset).write(),
            [operand.view for operand in self.operands],
            self.output_view,
        )


def _integers(*values: int) -> np.ndarray:
    return np.array(values, np.int64)


class _Body:
    """It computes in fp32, as the kernel does."""

    def __init__(self, attention: Attention, opset: int) -> None:
        self.attention, self.opset = attention, opset
        self.operations: list[Operation] = []
        self.types = {input_name(i): o.value.dtype for i, o in enumerate(attention.operands)}
        self.names: dict[str, str] = {}
        """What the program's own names stand for."""

    def write(self) -> list[Operation]:
        attention = self.attention
        q, k, v = (self.factor(index) for index in range(3))
        *leading, rows, columns = range(attention.factors[1].rank)
        k = self.add("Transpose", k, perm=[*leading, columns, rows])
        self.names[ANCHOR] = self.add("MatMul", q, k)
        programs, last_axis = attention.scores, max(f.rank for f in attention.factors[:2]) - 1
        scores = self.run(programs.program)
        is_future = self.future_keys(last_axis) if programs.causal else None
        if is_future:
            future = self.run(programs.future) if programs.future else self.read(-np.inf)
            scores = self.add("Where", is_future, future, scores)
        weights = self.add("Softmax", scores, axis=last_axis)
        if attention.zero_nan_rows:
            weights = self.add("Where", self.add("IsNaN", weights), self.read(0.0), weights)
        if attention.zero_masked_rows:
            is_masked = self.add("Less", self.largest(scores, last_axis), self.read(_LOWEST))
            weights = self.add("Where", is_masked, self.read(0.0), weights)
        if programs.visible:
            visible = self.add("Expand", self.run(programs.visible), self.add("Shape", scores))
            if is_future:
                visible = self.add("Where", is_future, self.read(0.0), visible)
            is_seen = self.read(self.largest(visible, last_axis), _BOOL)
            weights = self.add("Where", is_seen, weights, self.read(0.0))
        result = self.add("MatMul", weights, v)
        if attention.merged_width is not None:
            result = self.add("Transpose", result, perm=HEADS_FIRST)
            result = self.add("Reshape", result, _integers(0, 0, attention.merged_width))
        self.read(result, attention.result.dtype or _FLOAT)
        return self.operations

    def add(self, op_type: str, *args: Source, **attributes: Any) -> str:
        name = f"value{len(self.operations)}"
        converted = tuple(ir.convenience.convert_attributes(attributes))
        self.operations.append(Operation(name, op_type, args, converted))
        self.types[name] = _BOOL if op_type in _LOGIC + _TESTS else attributes.get("to", _FLOAT)
        return name

    def read(self, arg: Argument, dtype: ir.DataType = _FLOAT) -> Any:
        if not isinstance(arg, str):
            return np.array(arg, dtype.numpy())
        name = self.names.get(arg, arg)
        return name if self.types[name] == dtype else self.add("Cast", name, to=int(dtype))

    def largest(self, value: str, axis: int) -> str:
        if self.opset < 18:
            return self.add("ReduceMax", value, axes=[axis])
        return self.add("ReduceMax", value, _integers(axis))

    def factor(self, index: int) -> str:
        factor = self.attention.factors[index]
        value = self.read(input_name(index))
        if factor.columns:
            start, stop = factor.columns
            if self.opset < 10:
                value = self.add("Slice", value, starts=[start], ends=[stop], axes=[2])
            else:
                value = self.add("Slice", value, *map(_integers, (start, stop, 2)))
            shape = _integers(0, 0, int(factor.heads), self.attention.head_size)
            value = self.add("Transpose", self.add("Reshape", value, shape), perm=HEADS_FIRST)
        if factor.repeats > 1:
            shared = _integers(*range(int(factor.heads))).repeat(factor.repeats)
            value = self.add("Gather", value, shared, axis=1)
        return value

    def run(self, program: Program) -> str:
        result = ANCHOR
        for index, step in enumerate(program.steps):
            result = self.names[step_name(index)] = self.step(step)
        return self.read(result)

    def step(self, step: Step) -> str:
        if step.op == "Cast":
            return self.add("Cast", self.read(step.args[0]), to=step.attributes["to"])
        truths = len(step.args) if step.op in _LOGIC else int(step.op == "Where")
        args = [self.read(a, _BOOL if i < truths else _FLOAT) for i, a in enumerate(step.args)]
        if step.op == "Clip" and self.opset < 11:
            return self.add("Clip", args[0], min=step.args[1], max=step.args[2])
        return self.add(step.op, *args, **step.attributes)

    def future_keys(self, last_axis: int) -> str:
        """NonZero counts in every opset, which Range and Trilu do not."""
        shape, one = self.add("Shape", self.names[ANCHOR]), ir.tensor(np.ones(1, np.float32))
        rows, columns = (
            self.add("NonZero", self.add("ConstantOfShape", size, value=one))
            for axis in (last_axis - 1, last_axis)
            for size in [self.add("Gather", shape, _integers(axis))]
        )
        return self.add("Greater", columns, self.add("Transpose", rows))
