"""What a FusedAttention anchor computes, in standard ONNX."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from ...ops.kernels.attention import FACTORS
from ...ops.spec.program import input_name
from ..graph.builder import Builder
from ..nodes.program_bodies import ProgramWriter
from .cache_body import attended, hidden_keys, valid_values
from .spelling import Spelling, matrix_dims

_FLOAT, _BOOL = ir.DataType.FLOAT, ir.DataType.BOOL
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
        scope = ProgramWriter(op, inputs, self.input_types)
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
        scores = scope.run(given["scores"], products)
        causal, window = given["causal"], given.get("window", 0)
        if is_hidden := hidden_keys(op, products, self.product_rank - 1, keys, causal, window):
            future = scope.run(given["future"], products) if given["future"] else -np.inf
            scores = op.Where(is_hidden, future, scores)
        weights = op.Softmax(scores, axis=axis)
        if given["zero_nan_rows"]:
            weights = op.Where(op.IsNaN(weights), 0.0, weights)
        if given["zero_masked_rows"]:
            weights = op.Where(op.Less(op.ReduceMax(scores, axes=[axis]), _LOWEST), 0.0, weights)
        if given["visible"]:
            visible = op.Expand(scope.run(given["visible"], products), op.Shape(scores))
            if is_hidden:
                visible = op.Where(is_hidden, 0.0, visible)
            weights = op.Where(op.Cast(op.ReduceMax(visible, axes=[axis]), to=_BOOL), weights, 0.0)
        result = op.MatMul(scope.run(given["weights"], weights), v)
        result = op.Where(keys.stops, np.nan, result) if keys.stops else result
        typed = zip((result, keys.k, keys.v), self.result_types, strict=False)
        return [x if dtype == _FLOAT else op.Cast(x, to=dtype) for x, dtype in typed]
