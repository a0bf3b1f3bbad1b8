"""A node's inputs and attributes, in a form that is the same whichever opset and tool wrote it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir

from ..graph.builder import find_schema
from ..graph.dims import rank_of
from ..graph.values import attribute_of, given_inputs, is_op

Argument = ir.Value | ir.Attr | None

IMPLIED = {
    **dict.fromkeys(("dilations", "steps", "strides"), 1),
    **dict.fromkeys(("constant_value", "output_padding", "pads"), 0),
}
"""What each element of these is if they are omitted, though no schema says so."""

_COMMUTATIVE = ("Add", "And", "Equal", "Max", "Mean", "Min", "Mul", "Or", "Sum", "Xor")
_SOFTMAXES = ("Hardmax", "LogSoftmax", "Softmax")
_REDEFINED_IN = {
    **dict.fromkeys(_SOFTMAXES, 13),
    **{"DFT": 20, "GroupNormalization": 21, "Resize": 11, "RoiAlign": 16},
}
"""Any other op has only gained arguments, whose defaults keep its meaning."""


@dataclass(frozen=True)
class Pair:
    """One argument of a pattern's node, and the same of the model's."""

    name: str
    wanted: Argument
    found: Argument


def pairings(wanted: ir.Node, opset: int, found: ir.Node, its_opset: int) -> Iterator[list[Pair]]:
    """Each way in which the arguments of two nodes of one type may correspond."""
    ours, theirs = (find_schema(found.op_type, version) for version in (opset, its_opset))
    if ours is None or theirs is None or not _means_the_same(found, opset, its_opset):
        return
    if is_op(found, "Split") and len(wanted.outputs) != len(found.outputs):
        return
    left, right = _arguments(wanted, ours, theirs), _arguments(found, theirs, ours)
    if is_op(found, "Conv", "ConvTranspose") and "kernel_shape" not in left:
        right.pop("kernel_shape", None)  # The weight has it too.
    names = [name for name in left | right if name != "num_outputs"]
    yield (pairs := [Pair(name, left.get(name), right.get(name)) for name in names])
    if is_op(found, *_COMMUTATIVE) and len(pairs) == 2 and pairs[0].found is not pairs[1].found:
        first, second = pairs
        yield [
            Pair(first.name, first.wanted, second.found),
            Pair(second.name, second.wanted, first.found),
        ]


def canonical(node: ir.Node, name: str, array: np.ndarray) -> np.ndarray:
    """Axes count from the front and, where their order does not matter, ascend."""
    is_of_input = name in ("axes", "axis") and not is_op(node, "OneHot", "Unsqueeze")
    if not is_of_input or (rank := rank_of(given_inputs(node)[0])) is None:
        return array
    axes = np.where(array < 0, array + rank, array)
    return np.sort(axes) if axes.ndim and not is_op(node, "Pad", "Resize", "Slice") else axes


def _means_the_same(node: ir.Node, opset: int, its_opset: int) -> bool:
    since = _REDEFINED_IN.get(node.op_type, 0)
    if (opset < since) == (its_opset < since):
        return True
    axis = attribute_of(node, "axis", 1 if its_opset < since else -1)
    return is_op(node, *_SOFTMAXES) and axis in (-1, (rank_of(given_inputs(node)[0]) or 0) - 1)


def _arguments(
    node: ir.Node, schema: onnx.defs.OpSchema, other: onnx.defs.OpSchema
) -> dict[str, Argument]:
    """An input goes by its position, unless it is a setting, which may also be an attribute."""
    given: dict[str, Argument] = {}
    for index, value in enumerate(node.inputs):
        name = schema.inputs[min(index, len(schema.inputs) - 1)].name
        if value is not None:
            is_setting = name in (*other.attributes, *IMPLIED, "axes")
            given[name if is_setting else f"input {index}"] = value
    defaults = {
        name: ir.serde.deserialize_attribute(formal.default_value)
        for name, formal in (other.attributes | schema.attributes).items()
        if formal.default_value.name
    }
    return given | {n: a for n, a in (defaults | dict(node.attributes)).items() if n not in given}
