"""Reductions and layer norms as anchors."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from ...ops.kernels.rowwise import LAYER_NORM, REDUCE
from ...ops.spec.node_format import MAX_NORMALISED
from ...ops.spec.program import Step, input_name
from ..graph.dims import rank_of
from ..graph.values import FLOATS, input_of, integers_of, is_read
from ..report import Refusal, require
from .anchor import Anchor, anchor_on
from .stand_ins import is_stand_in


def reduced_axes(node: ir.Node) -> list[int]:
    """The axes that a reduction or a global pool reduces, from the front if its rank is known."""
    rank = rank_of(node.inputs[0]) if node.inputs[0] else None
    axes = integers_of(node, "axes", 1)
    if axes is None:
        raise Refusal("its axes are not constant")
    if rank is None:
        require(axes and node.attributes.get_int("keepdims", 1), "its rank is unknown")
        return axes
    if not axes and not node.attributes.get_int("noop_with_empty_axes"):
        axes = list(range(2 if node.op_type.startswith("Global") else 0, rank))
    require(axes, "it reduces no axis")
    require(all(-rank <= axis < rank for axis in axes), f"axes={axes} is invalid")
    return sorted({axis % rank for axis in axes})


def reduce(kind: str) -> Callable[[ir.Node], Anchor]:
    def describe(node: ir.Node) -> Anchor:
        anchor = anchor_on(REDUCE, node, 1, FLOATS)
        axes = reduced_axes(node)
        anchor.attributes = {"kind": kind, "axes": axes}
        if input_of(node, 1):
            anchor.args.append(np.array(axes, np.int64))
        if not node.attributes.get_int("keepdims", 1):
            anchor.steps.append(Step("Squeeze", (anchor.result,), {"axes": tuple(axes)}))
        return anchor

    return describe


def layer_norm(node: ir.Node) -> Anchor:
    count = 1 if is_stand_in(node) else 3 if input_of(node, 2) else 2
    anchor = anchor_on(LAYER_NORM, node, count, FLOATS)
    require(not any(map(is_read, node.outputs[1:])), "its statistics are used")
    require(node.attributes.get_int("stash_type", 1) == 1, "it does not compute in float32")
    x, *affine = (operand.value.shape for operand in anchor.operands)
    axis = node.attributes.get_int("axis", -1)
    if x is None or not -len(x) <= axis < len(x):
        raise Refusal("its rank is unknown, or its axis is invalid")
    sizes = [size for size in x[axis:] if isinstance(size, int)]
    is_short = len(sizes) == len(x[axis:]) and math.prod(sizes) <= MAX_NORMALISED
    require(is_short, f"its rows may be longer than {MAX_NORMALISED}")
    require(all(shape == sizes for shape in affine), "its scale or bias is not shaped as a row")
    anchor.attributes = {"axis": axis, "epsilon": node.attributes.get_float("epsilon", 1e-5)}
    if node.op_type == "RMSNormalization":
        anchor.attributes["centred"] = False
    for index, op in enumerate(("Mul", "Add")[: len(affine)], start=1):
        anchor.steps.append(Step(op, (anchor.result, input_name(index))))
    return anchor
