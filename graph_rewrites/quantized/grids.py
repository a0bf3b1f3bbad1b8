"""The constant scale and zero point of a quantiser, and what they make of an array."""

from __future__ import annotations

from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np
import onnx_ir as ir

from ..graph.builder import Inserter
from ..graph.dims import dims_of
from ..graph.quantizers import is_dequantize, is_quantize, is_quantizer, parameter_shape
from ..graph.values import FLOATS, constant_of, discard_unread, given_inputs, input_of
from ..nodes.quantizer_steps import is_supported

_NIBBLES = (ir.DataType.INT4, ir.DataType.UINT4)


@dataclass(frozen=True, eq=False)
class Grid:
    """The numbers `(integer - zero) * scale`. Both arrays broadcast against the tensor."""

    scale: np.ndarray
    """In float32, finite and positive."""
    zero: np.ndarray
    """In the type that is stored."""

    @classmethod
    def of(cls, node: ir.Node | None) -> Grid | None:
        if node is None or not is_quantizer(node) or not (is_supported(node) or _has_nibbles(node)):
            return None
        shape, (x, *parameters) = parameter_shape(node), given_inputs(node)
        arrays = [array for value in parameters if (array := constant_of(value)) is not None]
        dtype = (node.outputs[0] if is_quantize(node) else x).dtype
        if shape is None or dtype is None or len(arrays) < len(parameters):
            return None
        scale, zero, *_ = *arrays, np.zeros(arrays[0].shape, dtype.numpy())
        length = (dims_of(x) or ())[-len(shape)] if shape else 1
        if not scale.size == zero.size == length or not (np.isfinite(scale) & (scale > 0)).all():
            return None
        return cls(scale.astype(np.float32).reshape(shape), zero.reshape(shape))

    @classmethod
    def behind(cls, value: ir.Value | None) -> Grid | None:
        """That of the DequantizeLinear which makes a value, if it is one for the whole tensor."""
        node = value.producer() if value else None
        grid = cls.of(node) if is_dequantize(node) else None
        return grid if grid and not grid.scale.ndim else None

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Grid)
            and self.zero.dtype == other.zero.dtype
            and np.array_equal(self.scale, other.scale)
            and np.array_equal(self.zero, other.zero)
        )

    @property
    def is_integer(self) -> bool:
        return self.zero.dtype.kind in "iu"

    @property
    def limits(self) -> tuple[int, int]:
        facts = np.iinfo(self.zero.dtype)
        return facts.min, facts.max

    def quantized(self, array: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            steps = array.astype(np.float32) / self.scale
            if not self.is_integer:
                largest = float(ml_dtypes.finfo(self.zero.dtype).max)
                return np.asarray(np.clip(steps, -largest, largest)).astype(self.zero.dtype)
            steps, (low, high) = np.rint(steps) + self.zero, self.limits
            return np.asarray(np.minimum(np.fmax(steps, low), high), self.zero.dtype)

    def dequantized(self, array: np.ndarray, dtype: np.dtype) -> np.ndarray:
        with np.errstate(over="ignore"):
            steps = array.astype(np.float32) - self.zero.astype(np.float32)
            return np.asarray(steps * self.scale).astype(dtype)

    def signed(self) -> Grid:
        """The same numbers, for uint8 that has moved down by 128."""
        return replace(self, zero=as_signed(self.zero))


def as_signed(array: np.ndarray) -> np.ndarray:
    return np.asarray(array ^ np.uint8(128)).view(np.int8)


def _has_nibbles(node: ir.Node) -> bool:
    """No step takes them, but a constant's can be widened."""
    x, zero = input_of(node, 0), input_of(node, 2)
    if not is_dequantize(node) or x is None or constant_of(x) is None or not input_of(node, 1):
        return False
    is_valid = node.outputs[0].dtype in FLOATS and (zero is None or zero.dtype == x.dtype)
    return is_valid and x.dtype in _NIBBLES


def integers_behind(value: ir.Value) -> ir.Value:
    """What the DequantizeLinear that makes this value reads."""
    node = value.producer()
    assert node is not None
    return given_inputs(node)[0]


def applied(quantizer: ir.Node, before: ir.Node, x: ir.Value, grid: Grid | None = None) -> ir.Value:
    """Another such node, for another tensor or with another grid."""
    node = Inserter(before, origin=x).node(quantizer.op_type, x, *quantizer.inputs[1:])
    node.domain, node.name = quantizer.domain, quantizer.name
    node.attributes.update(quantizer.attributes)
    if grid:
        set_grid(node, grid)
    result = node.outputs[0]
    result.type, result.shape = quantizer.outputs[0].type, x.shape
    return result


def set_grid(quantizer: ir.Node, grid: Grid, scale_type: ir.DataType | None = None) -> None:
    """The scale keeps its type, unless another is given."""
    op, old = Inserter(quantizer), given_inputs(quantizer)[1:]
    scale = grid.scale.astype((scale_type or old[0].dtype or ir.DataType.FLOAT).numpy())
    quantizer.resize_inputs(3)
    for index, array in enumerate((scale, grid.zero), start=1):
        quantizer.replace_input_with(index, op.constant(array.ravel() if array.ndim else array))
    if is_quantize(quantizer):
        quantizer.attributes.pop("output_dtype", None)
    discard_unread(*old)
