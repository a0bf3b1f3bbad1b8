"""The constant weight of a product, in floats or quantised, and several of them as one."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ..graph.builder import Builder
from ..graph.dims import rank_of
from ..graph.quantized import Packing, dequantizer_of, packing_of
from ..graph.quantizers import BYTES
from ..graph.values import FLOATS, add_constant, attribute_of, constant_of, given_inputs, input_of
from ..quantized.readers import as_factor


@dataclass(frozen=True)
class Matrix:
    """Equal ones are the same weight."""

    stored: tuple[ir.Value, ...]
    """The floats, the inputs of `DequantizeBlocks`, or else the bytes and any zero point."""
    axis: int
    """That of each of them which the product's columns run along."""
    packing: Packing | None = None

    @classmethod
    def of(cls, product: ir.Node) -> Matrix | None:
        weight, is_transposed = input_of(product, 1), bool(attribute_of(product, "transB"))
        if weight is None or weight.dtype not in (*FLOATS, *BYTES) or weight.is_graph_output():
            return None
        if weight.dtype in BYTES:
            found, zero = cls((weight, *filter(None, product.inputs[3:])), 1), input_of(product, 3)
            is_fixed = zero is None or (constant_of(zero) is not None and rank_of(zero) in (0, 1))
            return found if is_fixed and found._is_matrix else None
        if node := dequantizer_of(weight):
            has_blocks_along_k = (weight.producer() is node) == is_transposed
            found = cls(tuple(given_inputs(node)), 0, packing_of(node))
            return found if has_blocks_along_k and found._is_matrix else None
        found = cls((weight,), int(not is_transposed))
        return found if found._is_matrix else None

    @property
    def _is_matrix(self) -> bool:
        array = constant_of(self.stored[0])
        return array is not None and array.ndim == 2 and array.size > 0

    @property
    def is_integer(self) -> bool:
        return not self.packing and self.stored[0].dtype in BYTES

    @property
    def arrays(self) -> list[np.ndarray]:
        """With a column for each of the product's."""
        arrays = (array for x in self.stored if (array := constant_of(x)) is not None)
        return [array if self.axis else array.T for array in arrays]

    @property
    def columns(self) -> int:
        return self.arrays[0].shape[1]

    @property
    def kind(self) -> Hashable:
        """Those of one kind can be joined."""
        return self.packing, self.stored[0].dtype, len(self.arrays[0])

    def product(self, op: Builder, x: ir.Value, zero: ir.Value | None) -> ir.Value:
        """With one that `joined` made. `zero` is that of `x`, if they are integers."""
        weight, *points = self.stored
        if self.is_integer:
            return op.MatMulInteger(x, weight, zero, *points)
        return op.MatMul(x, as_factor(op, self.stored, self.packing) if self.packing else weight)


def joined(graph: ir.Graph, matrices: Sequence[Matrix]) -> Matrix:
    """Side by side."""
    first, parts = matrices[0], [matrix.arrays for matrix in matrices]
    if first.packing and (points := [each[2] for each in parts if each[2:]]):
        dtypes = {array.dtype for array in points}
        dtype = dtypes.pop() if len(dtypes) == 1 else np.dtype(np.float32)
        for each in parts:
            zero = each[2] if each[2:] else np.full_like(each[1], first.packing.default_zero, dtype)
            each[2:] = [zero.astype(dtype, copy=False)]
    if first.is_integer and any(each[1:] for each in parts):
        for each in parts:
            zero = each[1] if each[1:] else np.zeros((), each[0].dtype)
            each[1:] = [np.broadcast_to(zero, each[0].shape[1])]
    arrays = (np.concatenate(each, axis=-1) for each in zip(*parts, strict=True))
    name = f"{first.stored[0].name}_merged"
    stored = (add_constant(graph, name, array.T if first.packing else array) for array in arrays)
    return Matrix(tuple(stored), 0 if first.packing else 1, first.packing)
