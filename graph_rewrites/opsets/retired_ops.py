"""The experimental ops that ONNX has dropped and ONNX Runtime still runs, as standard ones.

Caffe's and Core ML's converters start a network with them, and nothing infers their types.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from ..graph.builder import Builder
from ..graph.dims import rank_of
from ..graph.values import FLOATS, input_of, replace_node, standard_op
from ..shapes.inference import TypedInserter
from .upgrade import OLDEST_OPSET

_END = np.iinfo(np.int64).max


def spell_retired_op(node: ir.Node) -> bool:
    """A node that ONNX Runtime would refuse is left for it to refuse."""
    spell, x = _SPELLINGS.get(standard_op(node)), input_of(node, 0)
    if spell is None or x is None or x.dtype not in FLOATS:
        return False
    op = TypedInserter(node)
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    try:
        result = spell(op, x, **attributes) if op.opset == OLDEST_OPSET else None
    except TypeError:  # An attribute is missing or unknown.
        return False
    if result is None:
        return False
    node.outputs[0].type, node.outputs[0].shape = result.type, result.shape
    replace_node(node, result)
    return True


def _like(x: ir.Value, numbers: float | np.ndarray) -> np.ndarray:
    assert x.dtype is not None
    return np.array(numbers, x.dtype.numpy())


def _scale(op: Builder, x: ir.Value, scale: float) -> ir.Value:
    return op.Mul(x, _like(x, scale))


def _affine(op: Builder, x: ir.Value, alpha: float = 1.0, beta: float = 0.0) -> ir.Value:
    return op.Add(_scale(op, x, alpha), _like(x, beta))


def _image_scaler(
    op: Builder, x: ir.Value, bias: list[float], scale: float = 1.0
) -> ir.Value | None:
    if rank_of(x) != 4 or not bias:
        return None
    return op.Add(_scale(op, x, scale), _like(x, np.reshape(bias, (-1, 1, 1))))


def _scaled_tanh(op: Builder, x: ir.Value, alpha: float, beta: float) -> ir.Value:
    return _scale(op, op.Tanh(_scale(op, x, beta)), alpha)


def _parametric_softplus(op: Builder, x: ir.Value, alpha: float, beta: float) -> ir.Value:
    return _scale(op, op.Softplus(_scale(op, x, beta)), alpha)


def _crop(
    op: Builder, x: ir.Value, border: list[int], scale: list[int] | None = None
) -> ir.Value | None:
    """`scale` is the result's height and width."""
    if rank_of(x) != 4 or len(border) != 4 or min(border) < 0 or (scale and len(scale) != 2):
        return None
    left, top, right, bottom = border
    ends = [top + scale[0], left + scale[1]] if scale else [-bottom or _END, -right or _END]
    return op.Slice(x, starts=[top, left], ends=ends, axes=[2, 3])


_SPELLINGS: dict[str, Callable[..., ir.Value | None]] = {
    "Affine": _affine,
    "Crop": _crop,
    "ImageScaler": _image_scaler,
    "ParametricSoftplus": _parametric_softplus,
    "Scale": _scale,
    "ScaledTanh": _scaled_tanh,
}
