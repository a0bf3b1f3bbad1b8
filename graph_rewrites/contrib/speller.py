"""The builder that the spellings write with."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from ..graph.builder import Shared
from ..graph.dims import Dim, Dims, alternatives, dims_of
from ..graph.values import FLOATS
from ..nodes.anchors import anchor_for
from ..nodes.stand_in_bodies import spell_out
from ..nodes.stand_ins import TYPE_ATTRIBUTES
from ..report import Refusal, require
from ..shapes.inference import TypedInserter

FP32 = ir.DataType.FLOAT
_RANGE_SINCE = 11

Results = ir.Value | Mapping[int, ir.Value]
"""An op's first output, or several by position."""


class Speller(TypedInserter):
    """Any method may raise Refusal, which leaves the new nodes dead."""

    def __init__(self, node: ir.Node, declared_names: Mapping[str, str], shared: Shared) -> None:
        super().__init__(node, node.outputs[0], shared)
        self._declared_names = declared_names

    def _place(self, node: ir.Node) -> None:
        super()._place(node)
        node.name = self.before.name  # For `keep_fp32` and the report.

    def product(self, op_type: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        """A MatMul, Gemm or Conv. Unless it fuses, the contrib op is faster than its parts."""
        node = self.node(op_type, *inputs, **attributes)
        anchor_for(node)
        return node.outputs[0]

    def composite(self, op_type: str, x: ir.Value, **attributes: Any) -> ir.Value:
        """A GELU or a bare norm, in fp32, as `collapse_composites` will find it."""
        types = dict.fromkeys(TYPE_ATTRIBUTES, FP32)
        return spell_out(self, op_type, self.wide(x), **attributes, **types)

    def wide(self, x: ir.Value) -> ir.Value:
        """ONNX Runtime's kernels compute in fp32, as ours do."""
        return x if x.dtype == FP32 else self.Cast(x, to=FP32)

    def like(self, x: ir.Value, other: ir.Value) -> ir.Value:
        require(other.dtype in FLOATS, "it is not in float32, float16 or bfloat16")
        return x if x.dtype == other.dtype else self.Cast(x, to=other.dtype)

    def biased(self, x: ir.Value, bias: ir.Value | None) -> ir.Value:
        return x if bias is None else self.Add(x, bias)

    def size(self, x: ir.Value, axis: int) -> ir.Value:
        """As a vector of one element. Layers share it, so that their masks turn out to be one."""
        require(self.opset >= _RANGE_SINCE, f"its spelling needs opset {_RANGE_SINCE}")
        if isinstance(dim := (dims_of(x) or ())[axis], int):
            return self.constant(np.array([dim], np.int64))
        return self.once(dim, lambda: self.Gather(self.Shape(x), [axis]))

    def positions(self, x: ir.Value, axis: int) -> ir.Value:
        """0, 1, 2 and so on, for each element along an axis."""
        if isinstance(dim := (dims_of(x) or ())[axis], int):
            return self.constant(np.arange(dim, dtype=np.int64))
        return self.Range(0, self.Squeeze(self.size(x, axis), axes=[0]), 1)

    def named_alike(self, left: Dim, right: Dim) -> bool:
        """Whether two sizes are equal, or the file declares them so."""
        dims = (*alternatives(left), *alternatives(right))
        return left == right or len(set(map(self.declared, dims))) == 1

    def declared(self, dim: Dim) -> Dim:
        """What the file calls a size."""
        return self._declared_names.get(str(dim), dim)


def shaped(x: ir.Value, what: str, *ranks: int) -> Dims:
    dims = dims_of(x)
    if dims is None or len(dims) not in ranks:
        raise Refusal(f"its {what} is not known to have {' or '.join(map(str, ranks))} axes")
    return dims


def fixed(dim: Dim, what: str) -> int:
    if isinstance(dim, str) or dim < 1:
        raise Refusal(f"the size of its {what} is open or 0")
    return dim
