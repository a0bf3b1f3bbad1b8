"""The programs inside an anchor, which no standard nodes stand behind, in standard ONNX."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ...ops.spec.formulas import PREDICATES
from ...ops.spec.program import ANCHOR, Argument, Program, Step, input_name, step_name
from ...ops.spec.quantization import QUANTIZERS, TABLE
from ...ops.spec.typed_steps import TYPE, type_named
from ..graph.builder import Builder
from .movement_bodies import spell_movement
from .quantizer_steps import spell_quantizer

_FLOAT, _BOOL = ir.DataType.FLOAT, ir.DataType.BOOL
_LOGIC = ("And", "Not", "Or", "Xor")


def spell_table(op: Builder, x: ir.Value, entries: Sequence[int], to: int) -> ir.Value:
    """Before opset 11, an index cannot be negative."""
    twice = np.tile(np.array(entries, ir.DataType(to).numpy()), 2)
    return op.Gather(twice, op.Add(op.Cast(x, to=ir.DataType.INT64), len(entries)))


class ProgramWriter:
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

    def run(self, program: Program, anchor: ir.Value) -> ir.Value:
        """The anchor and the result are in fp32."""
        self.values[ANCHOR] = anchor, _FLOAT
        name = ANCHOR
        for index, step in enumerate(program.steps):
            is_truth = step.op in _LOGIC or step.op in PREDICATES
            dtype = _BOOL if is_truth else step.attributes.get("to", _FLOAT)
            self.values[name := step_name(index)] = self._step(step), dtype
        return self.read(name)

    def _step(self, step: Step) -> ir.Value:
        if not step.is_elementwise:

            def read(name: str) -> ir.Value:
                return self.read(name) if name in step.names else self.values[name][0]

            return spell_movement(self.op, step, _FLOAT.numpy(), read)
        if step.op == TABLE:
            return spell_table(self.op, self.read(step.args[0]), **step.attributes)
        if step.op in QUANTIZERS:
            return spell_quantizer(self.op, step, [self.read(arg) for arg in step.args])
        given = {name: each for name, each in step.attributes.items() if name != "is_small"}
        dtype = ir.DataType.from_numpy(type_named(given.pop(TYPE, "float32")))
        are_truths = [self.values[name][1] for name in step.names] == [_BOOL, _BOOL]
        is_logic = step.op in _LOGIC or (step.op == "Equal" and are_truths)  # Floats need opset 11.
        truths = len(step.args) if is_logic else int(step.op == "Where")
        args = [self.read(arg, _BOOL) for arg in step.args[:truths]]
        args += [self._rounded(self.read(arg), dtype) for arg in step.args[truths:]]
        if step.op == "Cast":
            return self.op.Cast(args[0], to=given["to"])
        if step.op == "Clip":
            given["min"], given["max"] = args[1:]
            del args[1:]
        result = self.op(step.op, *args, **given)
        return result if step.op in PREDICATES else self._rounded(result, dtype)

    def _rounded(self, x: Any, dtype: ir.DataType) -> Any:
        """As a step that names its type does. A number has that type already."""
        if dtype == _FLOAT or not isinstance(x, ir.Value):
            return x
        return self.op.Cast(self.op.Cast(x, to=dtype), to=_FLOAT)
