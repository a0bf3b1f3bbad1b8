"""Reductions, norms and softmax as anchors."""

from __future__ import annotations

import json
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from ...ops.kernels.rowwise import LAYER_NORM, REDUCE, SOFTMAX
from ...ops.spec.program import Program, Step, input_name
from ..graph.dims import Dims, dims_of, rank_of, static
from ..graph.values import FLOATS, given_inputs, input_of, integers_of, is_read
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


def softmax(node: ir.Node) -> Anchor:
    """Before opset 13 it takes every axis from `axis` on."""
    assert node.graph is not None
    anchor = anchor_on(SOFTMAX, node, 1, FLOATS)
    if node.graph.opset_imports[""] < 13:
        axes = _axes_from(node, default=1)
    elif rank_of(anchor.operands[0].value) is None:
        axes = [node.attributes.get_int("axis", -1)]
    else:
        axes = _axes_from(node, default=-1)[:1]
    anchor.attributes = {"axes": axes}
    if node.op_type == "LogSoftmax":
        anchor.attributes["log"] = True
    return anchor


def layer_norm(node: ir.Node) -> Anchor:
    anchor = _stand_in_norm(node) if is_stand_in(node) else _standard_norm(node)
    if factor := node.attributes.get_string("factor"):
        anchor.attributes["factor"] = Program.from_json(json.loads(factor))
    else:
        anchor.attributes["epsilon"] = node.attributes.get_float("epsilon", 1e-5)
    if node.op_type == "RMSNormalization":
        anchor.attributes["centred"] = False
    return anchor


def _stand_in_norm(node: ir.Node) -> Anchor:
    anchor = anchor_on(LAYER_NORM, node, 1, FLOATS)
    anchor.attributes["axes"] = list(node.attributes.get_ints("axes", ()))
    if grouped := node.attributes.get_ints("grouped"):
        anchor.attributes["groups"] = grouped[0]
    return anchor


def _standard_norm(node: ir.Node) -> Anchor:
    anchor = anchor_on(LAYER_NORM, node, 3 if input_of(node, 2) else 2, FLOATS)
    require(not any(map(is_read, node.outputs[1:])), "its statistics are used")
    require(node.attributes.get_int("stash_type", 1) == 1, "it does not compute in float32")
    x, *affine = (dims_of(operand.value) for operand in anchor.operands)
    row = (x or ())[_axes_from(node, default=-1)[0] :]
    is_shaped = all(_may_match(row, dims) for dims in affine)
    require(is_shaped, "its scale or bias is not shaped as a row")
    anchor.attributes["axis"] = -len(row)
    for index, op in enumerate(("Mul", "Add")[: len(affine)], start=1):
        anchor.steps.append(Step(op, (anchor.result, input_name(index))))
    return anchor


def _axes_from(node: ir.Node, default: int) -> list[int]:
    axis, rank = node.attributes.get_int("axis", default), rank_of(given_inputs(node)[0])
    if rank is None:
        raise Refusal("its rank is unknown")
    require(-rank <= axis < rank, f"axis={axis} is invalid")
    return list(range(axis % rank, rank))


def _may_match(row: Dims, dims: Dims | None) -> bool:
    """A run in which open sizes differ is one that ONNX Runtime rejects, or broadcasts as we do."""
    if dims is None or len(dims) != len(row):
        return False
    return all(a == b or static((a, b)) is None for a, b in zip(row, dims, strict=True))
