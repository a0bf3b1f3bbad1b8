"""What a FusedAttention anchor computes, in standard ONNX."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from ...ops.kernels.attention import FACTORS
from ...ops.spec.formulas import PREDICATES
from ...ops.spec.program import ANCHOR, Argument, Program, Step, input_name, step_name
from ...ops.spec.quantization import QUANTIZERS
from ...ops.spec.typed_steps import TYPE, type_named
from ..graph.builder import Builder
from ..nodes.movement_bodies import spell_movement
from ..nodes.quantizer_steps import spell_quantizer
from .cache_body import attended, hidden_keys, valid_values
from .spelling import Spelling, matrix_dims

_FLOAT, _BOOL = ir.DataType.FLOAT, ir.DataType.BOOL
_LOGIC = ("And", "Not", "Or", "Xor")
_LOWEST = float(np.finfo(np.float32).min)


@dataclass(frozen=True)
class Body:
    """It computes in fp32, as the kernel does. The compared fields are what the config lacks."""

    attributes: Mapping[str, Any] = field(compare=False)
    input_types: tuple[ir.DataType | None, ...]
    result_types: tuple[ir.DataType | None, ...]
    key_rank: int
    product_rank: int
    weight_rank: int
    shared_heads: tuple[int, ...]

    @classmethod
    def of(cls, root: ir.Node, spelling: Spelling, attributes: Mapping[str, Any]) -> Body:
        return cls(
            attributes,
            tuple(value.dtype for value in root.inputs if value),
            tuple(value.dtype for value in root.outputs),
            len(matrix_dims(root.inputs[1])),
            len(spelling.dims),
            spelling.weight_rank,
            spelling.shared_heads,
        )

    def write(self, op: Builder, *inputs: ir.Value) -> list[ir.Value]:
        given, axis = self.attributes, self.weight_rank - 1
        scope = _Scope(op, inputs, self.input_types)
        factors = [scope.read(input_name(index)) for index in range(FACTORS)]
        zeros = zip(factors, given["zeros"] or [0] * FACTORS, strict=True)
        factors = [op.Sub(x, float(zero)) if zero else x for x, zero in zeros]
        pasts = [scope.read(input_name(index)) for index in given.get("cache", ())]
        sizes = (inputs[given[name]] if name in given else None for name in ("lengths", "capacity"))
        keys = attended(op, factors, pasts, *sizes)
        q, k, v = factors[0], keys.k, valid_values(op, keys)
        if self.shared_heads:
            k, v = (op.Gather(x, self.shared_heads, axis=1) for x in (k, v))
        *leading, rows, columns = range(self.key_rank)
        products = op.MatMul(q, op.Transpose(k, perm=[*leading, columns, rows]))
        scope.values[ANCHOR] = products, _FLOAT
        scores = scope.run(given["scores"])
        causal, window = given["causal"], given.get("window", 0)
        if is_hidden := hidden_keys(op, products, self.product_rank - 1, keys, causal, window):
            future = scope.run(given["future"]) if given["future"] else -np.inf
            scores = op.Where(is_hidden, future, scores)
        weights = op.Softmax(scores, axis=axis)
        if given["zero_nan_rows"]:
            weights = op.Where(op.IsNaN(weights), 0.0, weights)
        if given["zero_masked_rows"]:
            weights = op.Where(op.Less(op.ReduceMax(scores, axes=[axis]), _LOWEST), 0.0, weights)
        if given["visible"]:
            visible = op.Expand(scope.run(given["visible"]), op.Shape(scores))
            if is_hidden:
                visible = op.Where(is_hidden, 0.0, visible)
            weights = op.Where(op.Cast(op.ReduceMax(visible, axes=[axis]), to=_BOOL), weights, 0.0)
        scope.values[ANCHOR] = weights, _FLOAT
        result = op.MatMul(scope.run(given["weights"]), v)
        result = op.Where(keys.stops, np.nan, result) if keys.stops else result
        typed = zip((result, keys.k, keys.v), self.result_types, strict=False)
        return [x if dtype == _FLOAT else op.Cast(x, to=dtype) for x, dtype in typed]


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
            is_truth = step.op in _LOGIC or step.op in PREDICATES
            dtype = _BOOL if is_truth else step.attributes.get("to", _FLOAT)
            self.values[name := step_name(index)] = self._step(step), dtype
        return self.read(name)

    def _step(self, step: Step) -> ir.Value:
        if not step.is_elementwise:

            def read(name: str) -> ir.Value:
                return self.read(name) if name in step.names else self.values[name][0]

            return spell_movement(self.op, step, _FLOAT.numpy(), read)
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
