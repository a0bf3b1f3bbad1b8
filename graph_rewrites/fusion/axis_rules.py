"""The standard ops that work in any layout, once their axis arguments are renumbered."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from ...ops.spec.formulas import FORMULAS
from ..graph.builder import Inserter
from ..graph.dims import rank_of
from ..graph.values import (
    add_constant,
    constant_of,
    input_of,
    standard_op,
)
from ..graph.views import Layout, inverse

Slot = str | int
"""An attribute's name or an input's position."""


@dataclass(frozen=True)
class AxisRule:
    tensors: Sequence[int] = (0,)
    """The inputs that share a layout with the outputs."""
    axes: Mapping[Slot, int | Sequence[int]] = field(default_factory=dict)
    """Arguments that name axes, with their present values."""
    per_axis: Mapping[Slot, int] = field(default_factory=dict)
    """Arguments that list something for every axis, and how many such lists each holds."""

    def apply(self, graph: ir.Graph, node: ir.Node, layout: Layout) -> None:
        for slot, axes in self.axes.items():
            _write(graph, node, slot, np.take(layout, axes))
        for slot, lists in self.per_axis.items():
            order = [n * len(layout) + axis for n in range(lists) for axis in inverse(layout)]
            if (values := _read(node, slot)) is not None:
                _write(graph, node, slot, values[order])
            elif isinstance(slot, int) and (vector := node.inputs[slot]):
                node.replace_input_with(slot, Inserter(node, vector).Gather(vector, order))


def axis_rule(node: ir.Node) -> AxisRule | None:
    """How the node runs in another layout, or None if it cannot."""
    describe = _RULES.get(standard_op(node))
    rank = rank_of(node.outputs[0]) if describe else None
    if describe is None or rank is None or any(rank_of(v) != rank for v in node.outputs):
        return None
    rule = describe(node, rank)
    if rule is None or not all(_can_permute(node.inputs[i], rank) for i in rule.tensors):
        return None
    in_range = all(-rank <= axis < rank for axes in rule.axes.values() for axis in np.ravel(axes))
    return rule if in_range else None


def _can_permute(value: ir.Value | None, rank: int) -> bool:
    return value is not None and (rank_of(value) == rank or constant_of(value) is not None)


def _read(node: ir.Node, slot: Slot) -> np.ndarray | None:
    if isinstance(slot, str):
        return np.array(node.attributes[slot].value) if slot in node.attributes else None
    return constant_of(input_of(node, slot))


def _write(graph: ir.Graph, node: ir.Node, slot: Slot, values: np.ndarray) -> None:
    if isinstance(slot, str):
        node.attributes[slot] = ir.convenience.convert_attribute(slot, values.tolist())
        return
    # Slice's indices are all int32 or all int64.
    if node.op_type == "Slice" and (starts := node.inputs[1]) and starts.dtype:
        values = values.astype(starts.dtype.numpy())
    node.resize_inputs(max(slot + 1, len(node.inputs)))
    node.replace_input_with(slot, add_constant(graph, f"{node.op_type.lower()}_argument", values))


def _named_axes(node: ir.Node, slot: Slot) -> AxisRule | None:
    axes = _read(node, slot)
    return None if axes is None or not axes.size else AxisRule(axes={slot: axes.tolist()})


def _concat(node: ir.Node, rank: int) -> AxisRule:
    return AxisRule(range(len(node.inputs)), {"axis": node.attributes.get_int("axis", 0)})


def _split(node: ir.Node, rank: int) -> AxisRule:
    return AxisRule(axes={"axis": node.attributes.get_int("axis", 0)})


def _slice(node: ir.Node, rank: int) -> AxisRule | None:
    starts, axes = (1, 3) if len(node.inputs) > 1 else ("starts", "axes")
    if "axes" in node.attributes or input_of(node, 3):
        return _named_axes(node, axes)
    values = _read(node, starts)
    return None if values is None else AxisRule(axes={axes: range(values.size)})


def _pad(node: ir.Node, rank: int) -> AxisRule | None:
    if input_of(node, 3):
        return None  # ONNX Runtime overlooks `axes` when it moves a body's Transpose past.
    if node.attributes.get_string("mode", "constant") != "constant":
        return None  # The CUDA provider is many times quicker to mirror the last two axes.
    return AxisRule(per_axis={1 if len(node.inputs) > 1 else "pads": 2})


def _resize(node: ir.Node, rank: int) -> AxisRule | None:
    # The CUDA provider interpolates only along the last axes.
    is_nearest = node.attributes.get_string("mode", "nearest") == "nearest"
    crops = node.attributes.get_string("coordinate_transformation_mode") == "tf_crop_and_resize"
    # ONNX Runtime misreads negative `axes`, and overlooks any as it does a Pad's.
    if not is_nearest or crops or "axes" in node.attributes:
        return None
    # Sizes come after scales, which are then omitted or empty.
    given = [i for i, value in enumerate(node.inputs) if value is not None and value.shape != [0]]
    return AxisRule(per_axis={given[-1]: 1}) if len(given) > 1 else None


def _elementwise(node: ir.Node, rank: int) -> AxisRule:
    shapes = {i: value.shape for i, value in enumerate(node.inputs) if value is not None}
    is_scalar = {i: s is not None and all(dim == 1 for dim in s) for i, s in shapes.items()}
    return AxisRule([index for index in shapes if not is_scalar[index]])


_OTHER_ELEMENTWISE = (
    *("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Ceil", "Cos", "Cosh", "Equal", "Floor"),
    *("IsInf", "Mod", "Round", "Shrink", "Sin", "Sinh", "Tan", "Xor"),
)

_RULES: dict[str, Callable[[ir.Node, int], AxisRule | None]] = {
    "Concat": _concat,
    "Pad": _pad,
    "Resize": _resize,
    "Slice": _slice,
    "Split": _split,
    "Upsample": _resize,
    **dict.fromkeys((*FORMULAS, *_OTHER_ELEMENTWISE), _elementwise),
}
