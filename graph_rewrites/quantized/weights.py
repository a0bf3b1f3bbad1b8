"""The quantised constant that is a layer's second factor, however it was transposed on its way."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx_ir as ir

from ..graph.layouts import Layout, identity, permutation_of
from ..graph.quantizers import is_dequantize
from ..graph.values import attribute_of, constant_of, given_inputs, is_op, producer_of
from ..report import require
from .grids import Grid, as_signed

_INT8 = np.iinfo(np.int8)


@dataclass(frozen=True, eq=False)
class Weight:
    """As a Conv or a MatMul would read it, with a grid that varies only along the channels."""

    array: np.ndarray
    grid: Grid
    axis: int
    """That of the layer's output channels."""
    origin: tuple[ir.Node, Layout]
    """Weights of the same origin are equal."""

    @classmethod
    def of(cls, layer: ir.Node) -> Weight | None:
        """Raises Refusal if its scales cannot be taken out of the sum."""
        value = given_inputs(layer)[1]
        orders: list[Layout] = [(1, 0)] if attribute_of(layer, "transB") else []
        while (move := producer_of(value, "Transpose")) and (perm := permutation_of(move)):
            value, orders = given_inputs(move)[0], [perm, *orders]
        node = value.producer()
        array = constant_of(node.inputs[0]) if node and is_dequantize(node) else None
        if node is None or array is None or not array.size or not (grid := Grid.of(node)):
            return None
        order = identity(array.ndim)
        for perm in orders:
            order = tuple(order[axis] for axis in perm)
        require(is_op(layer, "Conv") or array.ndim == 2, "it has a batch of weights")
        axis = 0 if is_op(layer, "Conv") else array.ndim - 1
        scale, zero = (
            each.reshape((1,) * (array.ndim - each.ndim) + each.shape).transpose(order)
            for each in (grid.scale, grid.zero)
        )
        require(scale.size == scale.shape[axis], "its scales vary along the depth")
        return cls(array.transpose(order), Grid(scale, zero), axis, (node, order))

    @property
    def channels(self) -> int:
        return self.array.shape[self.axis]

    @cached_property
    def steps(self) -> np.ndarray:
        """Its elements, less their zero points."""
        wide = np.int16 if self.array.dtype in (np.int8, np.uint8) else np.float32
        return self.array.astype(wide) - self.grid.zero.astype(wide)

    @property
    def scales(self) -> np.ndarray:
        return self.grid.scale.astype(np.float64).ravel()

    @property
    def gain(self) -> float:
        """How widely the layer's results spread for inputs of order 1."""
        squares = self.total(np.square(self.steps, dtype=np.float32))
        return float(np.sqrt(np.mean(squares * self.scales**2)))

    def total(self, terms: np.ndarray) -> np.ndarray:
        """For each channel."""
        depth = tuple(axis for axis in range(terms.ndim) if axis != self.axis)
        return terms.sum(axis=depth, dtype=np.float64)

    def as_int8(self) -> tuple[np.ndarray, np.ndarray | None]:
        """With a zero point only if it cannot do without one."""
        array, zero = self.array, self.grid.zero
        if _INT8.min <= self.steps.min() and self.steps.max() <= _INT8.max:
            is_ready = array.dtype == np.int8 and not zero.any()
            return (array if is_ready else self.steps.astype(np.int8)), None
        if array.dtype == np.uint8:
            array, zero = as_signed(array), as_signed(zero)
        return array, squeezed(zero.ravel())


def squeezed(array: np.ndarray) -> np.ndarray:
    """A scalar, if all elements are equal."""
    return np.asarray(array.flat[0]) if (array == array.flat[0]).all() else array
